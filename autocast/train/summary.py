"""Event files for TensorBoard, and control over when they are written. It needs tensorboardX."""

from autocast.train._summary_function import OptionalSummariesFunction
from autocast.train._summary_writer import (
    SummaryWriter,
    create_file_writer,
    record_if,
    scalar,
    should_record_summaries,
)

__all__ = [
    "OptionalSummariesFunction",
    "SummaryWriter",
    "create_file_writer",
    "record_if",
    "scalar",
    "should_record_summaries",
]
