"""What a run reports: warnings, and TensorBoard's files."""

import contextlib
import warnings


@contextlib.contextmanager
def no_warnings():
    """Turn every warning inside the block into an error."""
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        yield


@contextlib.contextmanager
def ignoring(message=""):
    """Ignore the warnings whose text starts with the pattern ``message``. pytest's marks do not reach the ranks."""
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", message=message)
        yield


def read_events(folder):
    """Return the scalars, histograms and pictures in TensorBoard's files, each as ``{tag: {step: value}}``."""
    from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

    events = EventAccumulator(str(folder), {"scalars": 0, "histograms": 0, "images": 0}).Reload()

    def by_tag(kind, read, field):
        found = {}
        for tag in events.Tags()[kind]:
            found[tag] = {event.step: getattr(event, field) for event in read(tag)}
        return found

    return [
        by_tag("scalars", events.Scalars, "value"),
        by_tag("histograms", events.Histograms, "histogram_value"),
        by_tag("images", events.Images, "encoded_image_string"),
    ]
