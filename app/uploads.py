"""A visitor's files. Commands name each as it is named on the visitor's own disk."""

from dataclasses import dataclass
from typing import TYPE_CHECKING

from app.offered import Source
from planner.report.escape import one_line

if TYPE_CHECKING:
    from calibration.steps.profile import Calibration

LONGEST_NAME = 255


@dataclass(frozen=True)
class Fitted:
    """A harness file and its fit, which no other visitor sees until it is saved."""

    file: str
    content: bytes
    calibration: "Calibration"


def shown_name(name: str) -> str:
    """Only ever shown. A file on the server goes by `file_name`."""
    return one_line(name[-LONGEST_NAME:]) or "upload"


def request_log(name: str, content: bytes) -> Source:
    name = shown_name(name)
    return Source(name, name, content)
