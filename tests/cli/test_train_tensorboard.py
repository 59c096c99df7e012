"""TensorBoard's own readers get from a run's events what its logs hold."""

from pathlib import Path

import numpy as np
from tensorboard.backend.event_processing import event_accumulator, plugin_event_accumulator

from support.command import COLOTRAIN, COULD_NOT, metrics, refused, train

FOLDER = "run/tensorboard"
TAGS = {
    "train/loss": ("metrics.jsonl", "loss"),
    "train/grad_norm": ("metrics.jsonl", "grad_norm"),
    "train/learning_rate": ("metrics.jsonl", "lr"),
    "train/tokens_per_second": ("metrics.jsonl", "tokens_per_s"),
    "eval/loss": ("eval.jsonl", "loss"),
    "eval/perplexity": ("eval.jsonl", "perplexity"),
}


def assert_reads_as_the_logs(server):
    """`server` is the reader behind TensorBoard's pages, and `script` the one to import."""
    script = event_accumulator.EventAccumulator(FOLDER).Reload()
    server.Reload()
    assert set(script.Tags()["scalars"]) == TAGS.keys()
    for tag, (log, field) in TAGS.items():
        logged = [(line["step"], np.float32(line[field])) for line in metrics("run", log)]
        assert [(event.step, event.value) for event in script.Scalars(tag)] == logged
        shown = [(event.step, event.tensor_proto.float_val[0]) for event in server.Tensors(tag)]
        assert shown == logged


def new_server():
    return plugin_event_accumulator.EventAccumulator(FOLDER)


def test_events_through_resumes_a_crash_and_a_new_start(job):
    """Steps above 127 take two bytes."""
    job += " --eval-data held-out.bin --threads 1 --seq-len 2"
    train(job, "--steps 130 --save-every 128 --eval-every 43")
    watching = new_server()
    assert_reads_as_the_logs(watching)
    for resume in "auto --steps 133", "run/step-128 --overwrite --steps 131 --eval-every 0":
        train(job, "--resume", resume)
        assert_reads_as_the_logs(watching)
        assert_reads_as_the_logs(new_server())

    (events,) = Path(FOLDER).iterdir()
    events.write_bytes(events.read_bytes() + events.read_bytes()[:20])
    train(job, "--resume auto --steps 132")
    assert_reads_as_the_logs(new_server())
    train(job, "--steps 2 --overwrite")
    assert_reads_as_the_logs(new_server())


def test_a_file_in_the_place_of_the_folder_is_refused(job):
    Path("run").mkdir()
    Path(FOLDER).write_text("mine")
    refused(job, program=COLOTRAIN, code=COULD_NOT, saying=[FOLDER, "move it"])
