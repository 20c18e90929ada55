from ..engines.updates import record_schedule, why_not_joint  # noqa: F401
