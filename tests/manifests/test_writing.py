"""Manifests through the command line, Python and the report, and the folder that takes them."""

import io
import json
import zipfile

import pytest

import planner
from planner.errors import InputError
from planner.manifests.folder import write_folder
from planner.manifests.render import manifests_of
from planner.report.document import as_markdown
from tests.manifests.fleets import SAVED, SMALL, WIDE, files_for, plan_for

ASKED = ("--model", "llama-3.1-8b", "--gpu", "h100", "--slo", "ttft.p99=2s")


def texts(folder):
    return {path.name: path.read_text() for path in folder.iterdir()}


def test_a_plan_writes_what_replays_as_it_predicted(servecast, tmp_path):
    rows = (f"{n / 50},2000,20" for n in range(150))
    (trace := tmp_path / "trace.csv").write_text(
        "\n".join(["arrival_s,prompt_tokens,output_tokens", *rows])
    )
    fixed = ("--tp", 1, "--max-num-seqs", 64, "--max-num-batched-tokens", 4096)
    fixed += ("--router", "least-loaded", "--name", "Chat EU", "--json")
    made = servecast("plan", trace, *ASKED, *fixed, "--manifests", folder := tmp_path / "a" / "b")
    assert "have not been run on a GPU cluster" in made.err
    planned = made.json["recommended"]
    replayed = servecast("replay", trace, "--from-server", folder, "--json").json
    assert replayed["gpus"] == planned["gpus"] > 1
    assert replayed["ttft_ms"] == planned["predicted"]["ttft_ms"]

    servecast("plans", "show", "Chat EU", "--manifests", tmp_path / "saved")
    plan = planner.load_plan("Chat EU")
    assert texts(folder) == texts(tmp_path / "saved") == plan.manifests(tmp_path / "python")
    assert texts(tmp_path / "python") == texts(folder)
    assert "name: chat-eu-server" in plan.manifests()["kubernetes.yaml"]


def test_the_report_and_the_zip_have_each_file():
    for plan in (SAVED, plan_for(WIDE), plan_for(SMALL | {"replicas": 20})):
        manifests, report = manifests_of(plan), as_markdown(plan)
        archive = zipfile.ZipFile(io.BytesIO(manifests.zipped()))
        assert {name: archive.read(name).decode() for name in archive.namelist()} == manifests.files
        assert "kubernetes.yaml" in report and "not been run on a GPU cluster" in report
        assert ("compose.yaml" in report) == ("compose.yaml" in manifests.files)
    assert "compose.yaml starts 8 of the 20 replicas" in " ".join(manifests.notes)
    plan["recommended"]["router"] = "prefix-aware"
    assert "guesses a replica's cache" in as_markdown(plan)
    assert "kubernetes.yaml" not in as_markdown(plan_for(SMALL | {"scheduler": "tgi"}))


def test_a_rule_that_misses_the_slo_is_not_deployed():
    manifests = manifests_of(plan_for(SMALL, autoscaling={"rule": "max=2,target=9", "met": False}))
    assert "ScaledObject" not in manifests.files["kubernetes.yaml"]
    assert "misses the SLO" in " ".join(manifests.notes)


def test_an_earlier_plans_files_go_and_others_stay(tmp_path):
    (tmp_path / "ingress.yaml").write_text("mine")
    write_folder(files_for(SMALL), tmp_path)
    path = tmp_path / "compose.yaml"
    path.write_bytes(path.read_bytes().replace(b"\n", b"\r\n"))  # as Git may check it out
    assert write_folder(wide := files_for(WIDE), tmp_path) == ["compose.yaml"]
    assert texts(tmp_path) == wide | {"ingress.yaml": "mine"}


@pytest.mark.parametrize("name", ["compose.yaml", "kubernetes.yaml"])
def test_a_file_that_was_changed_is_never_lost(name, tmp_path):
    write_folder(files_for(SMALL), tmp_path)
    with (tmp_path / name).open("a") as file:
        file.write("# mine\n")
    before = texts(tmp_path)
    with pytest.raises(InputError, match=f"holds {name}"):
        write_folder(files_for(WIDE), tmp_path)
    assert texts(tmp_path) == before


def test_what_could_not_be_written_is_refused_before_the_search(servecast, tmp_path):
    (tmp_path / "compose.yaml").write_text(json.dumps({"services": {}}))
    for folder, more, words in (
        (tmp_path, (), "did not write"),
        (tmp_path / "compose.yaml" / "inner", (), "Name a folder"),
        (tmp_path / "new", ("--scheduler", "orca"), "no manifests for orca"),
    ):
        outcome = servecast("plan", "absent.csv", *ASKED, *more, "--manifests", folder, status=2)
        assert words in " ".join(outcome.err.split())
    assert not (tmp_path / "new").exists()
