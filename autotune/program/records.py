"""A problem's outcome as it passes from the process that tuned it to the other ranks and to `foretune tune`."""

import json
from dataclasses import asdict, replace
from typing import Any, NamedTuple

from foretune.autotune.failures import Failure
from foretune.autotune.run.summary import outcome_fields
from foretune.autotune.run.task import TuningOutcome
from foretune.kernels.config import DeviceModel
from foretune.kernels.configs.entry import Entry, parse_entry
from foretune.kernels.configs.fields import parse_problem
from foretune.kernels.configs.rejection import parse_rejection

_DETAILS = ("cause", "trials", "doubt", "crowding", "remark", "ratios")


class Record(NamedTuple):
    """`faced` is the `identity` of the entry that the file had for the problem."""

    model: DeviceModel
    outcome: TuningOutcome
    seconds: float
    faced: str


def identity(entry: Entry | None) -> str:
    return json.dumps([entry.config, entry.use, entry.kernel_hash, entry.compiler], sort_keys=True) if entry else ""


def record_fields(record: Record) -> dict[str, Any]:
    outcome = record.outcome
    return {
        **outcome_fields(outcome),
        **{name: getattr(outcome, name) for name in _DETAILS},
        "rejections": [json.loads(rejection.text) for rejection in outcome.rejections],
        "device": asdict(record.model),
        "seconds": record.seconds,
        "faced": record.faced,
    }


def parse_record(fields: dict[str, Any]) -> Record:
    outcome = TuningOutcome(
        parse_problem(fields),
        fields["status"],
        replace(parse_entry(fields), extra={}) if "config" in fields else None,
        failures=tuple((each["config"], Failure(each["kind"], each["cause"])) for each in fields["failures"]),
        rejections=tuple(map(parse_rejection, fields.get("rejections", ()))),
        **{name: fields[name] for name in _DETAILS if name in fields},
    )
    return Record(DeviceModel(**fields["device"]), outcome, fields.get("seconds", 0.0), fields.get("faced", ""))
