"""What one visitor cannot do to another, or to the server."""

import json
import socket

import pytest

from app import logs
from app.session import MAX_UPLOADS, Session
from tests.app import samples

SHEET = {"memory_gib": 80, "bandwidth_tb_s": 2, "bf16_tflops": 700, "link_gb_s": 64}


@pytest.fixture
def files(log):
    """Files on the server that the command line would accept."""
    shape = {"num_hidden_layers": 2, "hidden_size": 512, "num_attention_heads": 8}
    sizes = {"intermediate_size": 1024, "vocab_size": 1000, "max_position_embeddings": 8192}
    log.with_name("model.json").write_text(json.dumps({"model_type": "llama", **shape, **sizes}))
    log.with_name("gpu.json").write_text(json.dumps(SHEET))
    samples.request_log(log.with_name("private.csv"))


def test_uploads_and_settings_stay_with_their_visitor(visit, log):
    owner, other = visit("traces"), visit()
    owner.upload(samples.request_log(log.with_name("mine.csv"), seed=1))
    owner.go("what_if")
    owner.set("replicas", 7)
    other.run()
    assert "3 × H100" in other.text
    assert "mine" not in other.text + " ".join(other.app.selectbox("trace").options)
    assert "'mine.csv' is not here" in visit(**owner.app.query_params).errors[0]

    shorter = log.with_name("shorter.csv")
    shorter.write_text("\n".join(log.read_text().splitlines()[:101]))
    other.go("traces")
    other.upload(shorter, "mine.csv")
    assert "Requests | 100 |" in other.text


@pytest.mark.parametrize("name", ["export (1).csv", "-x.csv", "it's $HOME.csv"])
def test_the_command_names_an_upload_as_its_owner_does(name, visit, log, servecast):
    visitor = visit("traces")
    visitor.upload(log, name)
    log.with_name(name).write_bytes(log.read_bytes())
    servecast(*visitor.command("trace inspect"))


def test_only_the_latest_uploads_are_held(visit, log):
    visitor = visit("traces")
    for number in range(MAX_UPLOADS + 1):
        visitor.upload(log, f"{number}.csv")
    assert "so 0.csv was let go" in visitor.text
    held = [option for option in visitor.app.selectbox("trace").options if "upload" in option]
    assert held == [f"{number + 1}.csv (your upload)" for number in range(MAX_UPLOADS)]


@pytest.mark.parametrize(
    "query",
    [
        {"model": "model.json"},
        {"gpu": "gpu.json"},
        {"prefill-gpu": "gpu.json"},
        {"trace": "private.csv"},
        {"profile": "h100.json"},
        {"time-zone": "../private.csv"},
        {"from-vllm": "private.csv"},
        {"db": "other.db"},
        {"baseline": "model=model.json"},
        {"hold": "model=model.json"},
        {"search": "gpu=h200,gpu.json"},
        {"search": "prefill_gpu=gpu.json"},
        {"current": "replicas=2,model=model.json"},
    ],
    ids=str,
)
def test_a_link_cannot_name_a_file_on_the_server(visit, files, query):
    from planner.cost.bundled import FOLDER

    if "profile" in query:
        query = {"profile": str(FOLDER / query["profile"])}
    visitor = visit(**query)
    assert visitor.errors
    assert "the SLO" not in visitor.text


def test_a_pasted_command_opens_no_file_that_it_names(visit, files, log):
    log.with_name("engine.yaml").write_text("max-num-seqs: 7")
    visitor = visit("size")
    visitor.unfold("topic paste")
    visitor.app.text_area("pasted").set_value("vllm serve model.json --config engine.yaml")
    visitor.click("read pasted")
    assert "which is not offered here" in visitor.text and "is not at hand" in visitor.text
    assert visitor.app.query_params["model"] == "llama-3.1-8b"
    assert "max-num-seqs" not in visitor.app.query_params


def test_a_value_that_no_list_offers_is_not_taken(files):
    visitor = Session()
    visitor.set("model", "model.json")
    assert visitor.state.fleet["model"] == "llama-3.1-8b"
    assert "Unknown --model" in visitor.problems[0]


def test_the_operator_can_offer_those_files(visit, files, monkeypatch):
    offered = {"trace": ["private.csv"], "model": ["model.json"], "gpu": ["gpu.json"]}
    monkeypatch.setenv("SERVECAST_DASHBOARD", json.dumps(offered))
    assert "estimated from the datasheet, not measured" in visit().text


def test_steps_as_csv_are_refused_since_they_could_name_a_path(visit, files, log):
    header = (
        "model,tp,prefill_requests,prefill_tokens,decode_requests,decode_context_tokens,step_ms"
    )
    log.with_name("steps.csv").write_text(f"{header}\nmodel.json,1,0,0,1,10,5\n")
    visitor = visit("calibration")
    visitor.upload(log.with_name("steps.csv"), "../steps.csv")
    assert visitor.errors == ["_._steps.csv was not written by the harness. Name another file."]


def test_text_from_a_file_stays_text(visit, log):
    tenant = "<img src=x> ![x](x)"
    lines = log.read_text().splitlines()
    log.write_text("\n".join([f"{lines[0]},tenant", *(f"{line},{tenant}" for line in lines[1:])]))
    visitor = visit(slo="ttft.p99=1s@tenant")
    assert tenant in visitor.text
    assert "<img" not in visitor.html
    assert not visitor.app.markdown


def test_the_first_page_takes_the_trace_that_was_read_ahead(visit, log, monkeypatch):
    samples.request_log(log, seed=77)  # which no other test has left in the cache
    logs.read_ahead().join()
    monkeypatch.delattr(logs, "read_trace")
    assert "As it was read" in visit("traces").text


def test_the_command_refuses_what_it_cannot_serve(servecast):
    assert "is not a file" in servecast("dashboard", "absent.csv", status=2).err
    assert "Unknown GPU" in servecast("dashboard", "--gpu", "h99", status=2).err
    with socket.create_server(("127.0.0.1", 0)) as taken:
        port = taken.getsockname()[1]
        assert "Choose another --port" in servecast("dashboard", "--port", port, status=2).err
    assert "in full" in servecast("dashboard", "--port", port, "--public-url", "x", status=2).err
