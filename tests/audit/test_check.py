"""`stepserve check` gives the right verdict for each mode and each defect, and the server bears it out."""

import json
import os
import subprocess

import numpy as np
import psutil
import pytest
import torch
from harness import BINARY, Server, doubling, environment, run, wait_until
from server.artifacts import package
from server.compilable import Gru
from server.folders import save_script, write_manifest, write_model

from audit import programs
from audit.programs import ROW_BYTES, WIDTH, Sound

MIB = 1 << 20
# A small budget keeps the sweep short.
QUICK = ("--device", "cpu", "--threads", 1, "--memory", "1MiB")


def check(model, *args, exit_code=0, flags=QUICK):
    done = run("check", model, "--json", *flags, *args)
    assert done.returncode == exit_code, done.stdout + done.stderr
    report = json.loads(done.stdout)
    assert report["ok"] == (exit_code == 0)
    return report


def refusal(*args):
    done = run("check", *args, *QUICK)
    assert (done.returncode, done.stdout) == (2, "")
    return done.stderr


def flagged(report):
    """Every check that is more than a note."""
    statuses = {name: found["status"] for name, found in report["checks"].items()}
    return {name: status for name, status in statuses.items() if status not in ("ok", "note")}


def message(report, name):
    return report["checks"][name]["message"]


def working(report):
    return [name for name, mode in report["modes"].items() if mode["ok"]]


def test_sound_model_passes_with_figures_for_every_mode(tmp_path):
    module = Sound()
    report = check(write_model(tmp_path, module, max_batch=8))

    assert (report["mode"], report["batch_safe"], flagged(report)) == ("inference", True, {})
    assert {"state", "random", "training", "inputs", "rows", "agreement", "growth"} <= set(report["checks"])
    assert report["checks"]["inputs"]["status"] == "ok"
    assert report["torch"] == torch.__version__.partition("+")[0]
    weights = sum(tensor.nbytes for tensor in module.state_dict().values())
    assert working(report) == ["inference", "no_grad", "grad"]
    for mode in report["modes"].values():
        assert mode["cold_start_seconds"] == pytest.approx(mode["load_seconds"] + mode["first_step_seconds"])
        assert min(mode["load_seconds"], mode["first_step_seconds"], mode["step_seconds"]) > 0
        assert (
            weights + 2 * ROW_BYTES < mode["peak_bytes"] < weights + 20 * ROW_BYTES < mode["resident_bytes"]
        )
        assert (mode["growth_bytes"], mode["agrees"]) == (0, True)

    saved = {}

    def note(tensor):
        saved[tensor.data_ptr()] = tensor
        return tensor

    with torch.autograd.graph.saved_tensors_hooks(note, lambda tensor: tensor):
        module(torch.ones(1, WIDTH), torch.ones(1, WIDTH, requires_grad=True))
    own = {tensor.data_ptr() for tensor in module.state_dict().values()}
    assert report["naive_growth_bytes"] == sum(x.nbytes for at, x in saved.items() if at not in own) > 0


def test_auto_mode_is_the_one_that_the_server_takes(tmp_path):
    model = write_model(tmp_path / "model", programs.Descent(enables_grad=True), max_batch=4)
    report = check(model)

    assert (working(report), flagged(report)) == (["no_grad", "grad"], {})
    failed = report["modes"]["inference"]
    assert "does not require grad" in failed["error"]
    assert failed.keys() == report["modes"]["grad"].keys() and failed["step_seconds"] is None
    with Server(model, args=["--device", "cpu"]) as server:
        assert server.wait_for_log("loaded")["mode"] == report["mode"] == "no_grad"


def test_auto_mode_that_passes_the_warm_up_and_fails_later_is_an_error(tmp_path):
    report = check(write_model(tmp_path, programs.SeldomDescends()), exit_code=1)
    assert (working(report), flagged(report)) == (["grad"], {"warm_up": "error"})
    assert 'mode = "grad"' in message(report, "warm_up")


def test_sampler_whose_draws_depend_on_its_values_is_not_accused_of_mixing(tmp_path):
    report = check(write_model(tmp_path, programs.Poisson(), max_batch=8))
    assert (flagged(report), report["batch_safe"]) == ({"random": "warning", "rows": "untested"}, None)


def test_configured_mode_that_fails_is_an_error_and_mixing_without_batches_is_not(tmp_path):
    module = programs.Descent(enables_grad=False, averages=True)
    report = check(write_model(tmp_path, module, mode="no_grad", max_batch=1), exit_code=1)

    assert (working(report), report["mode"], flagged(report)) == (["grad"], "grad", {"mode": "error"})
    assert 'write `mode = "grad"`' in message(report, "mode")
    assert (report["batch_safe"], report["modes"]["grad"]["growth_bytes"]) == (False, 0)
    assert "when a row runs alone" in message(report, "rows")


def test_disagreement_and_own_noise_are_warnings_and_not_taken_for_state_or_mixing(tmp_path):
    done = run("check", write_model(tmp_path / "moody", programs.Moody(), max_batch=4), *QUICK)

    assert (done.returncode, done.stderr) == (0, "")
    rows = {line.split()[0]: line.split() for line in reversed(done.stdout.splitlines()) if line}
    assert [rows[mode][-1] for mode in ("inference", "no_grad", "grad")] == ["reference", "same", "differ"]
    assert "grad gives other results than inference: at step 1, `h_next` has" in " ".join(done.stdout.split())
    assert done.stdout.endswith(
        "it would be served under inference, but see the warnings: agreement, random.\n"
    )
    assert max(map(len, done.stdout.splitlines())) <= 100


def test_crash_and_hang_are_reported_and_the_other_modes_still_run(tmp_path):
    scratch = tmp_path / "scratch"
    scratch.mkdir()
    model = write_model(tmp_path / "doomed", programs.Doomed())
    for seconds in doubling(2):
        done = run("check", model, "--json", "--timeout", f"{seconds}s", *QUICK, env={"TMPDIR": scratch})
        # A busy machine can make any phase outlast the limit.
        if done.stdout.count("(--timeout)") == done.stdout.count("(--timeout) while running its first step"):
            break
    report = json.loads(done.stdout)

    assert "SIGSEGV" in report["modes"]["inference"]["error"]
    assert (
        f"hung for {seconds}s (--timeout) while running its first step" in report["modes"]["no_grad"]["error"]
    )
    assert (report["mode"], report["batch_safe"]) == ("grad", True)
    # Left to `auto`, a server would crash too.
    assert (done.returncode, flagged(report)) == (1, {"mode": "error"})
    assert 'write `mode = "grad"`' in message(report, "mode")
    assert os.listdir(scratch) == []


def test_hung_process_does_not_outlive_a_killed_check(tmp_path):
    class Stuck(Sound):
        def forward(self, x, h):
            while x.size(0) > 0:
                h = h * 1
            return h

    command = [BINARY, "check", write_model(tmp_path / "stuck", Stuck()), *map(str, QUICK)]
    with subprocess.Popen(command, env=environment({"TMPDIR": tmp_path})) as auditor:
        try:
            wait_until(
                lambda: any(b"first step" in path.read_bytes() for path in tmp_path.glob("*/journal")),
                "a step",
            )
            (child,) = psutil.Process(auditor.pid).children()
        finally:
            auditor.kill()

    def is_gone():
        try:
            return child.status() == psutil.STATUS_ZOMBIE
        except psutil.NoSuchProcess:
            return True

    wait_until(is_gone, "the probe to end")


def test_model_that_no_made_up_value_suits_fails_until_it_is_given_samples(tmp_path):
    model = write_model(tmp_path / "picky", programs.Picky())
    done = run("check", model, *QUICK)
    assert done.returncode == 1
    assert done.stdout.count("kelvins") == 3 and "\x1b" not in done.stdout
    assert "no mode works" in done.stdout and "not fit to serve" in done.stdout

    np.save(tmp_path / "x.npy", np.random.default_rng(0).uniform(250, 300, (3, WIDTH)))
    report = check(model, "--inputs", tmp_path / "x.npy", exit_code=1)
    # The server's warm-up has no samples, unless the manifest gives it one.
    assert (working(report), flagged(report)) == (["inference", "no_grad", "grad"], {"warm_up": "error"})
    assert "`example`" in message(report, "warm_up")


def test_rows_that_mix_only_through_their_state_are_an_error(tmp_path):
    report = check(write_model(tmp_path, programs.MixesState(), max_batch=2), exit_code=1)

    assert (report["batch_safe"], report["suggested_max_batch"]) == (False, 1)
    assert flagged(report) == {"rows": "error"}
    assert "when only a row's neighbours change, at step 2" in message(report, "rows")


def test_hidden_state_a_leak_and_written_inputs_are_not_taken_for_mixing(tmp_path):
    flags = ("--device", "cpu", "--threads", 1, "--memory", "4MiB")
    report = check(write_model(tmp_path, programs.Remembers(), max_batch=4), flags=flags)

    assert (flagged(report), report["batch_safe"]) == ({"state": "warning", "growth": "warning"}, True)
    assert [mode["growth_bytes"] for mode in report["modes"].values()] == [ROW_BYTES] * 3
    assert "it writes into `h`. " in message(report, "inputs")


@pytest.mark.filterwarnings("ignore::torch.jit.TracerWarning")
def test_trace_made_in_training_mode_is_caught_with_its_effects(tmp_path):
    torch.jit.trace(Sound().train(), (torch.rand(2, WIDTH),) * 2, check_trace=False).save(
        tmp_path / "model.pt"
    )
    write_manifest(tmp_path, Sound.tensors, program="model.pt", max_batch=4)
    report = check(tmp_path, exit_code=1)

    assert flagged(report) == {"training": "warning", "random": "warning", "rows": "error"}
    assert "dropout and batch norm in training mode" in message(report, "training")


def test_sweep_stops_at_the_largest_batch_that_fits_the_budget(tmp_path):
    flags = ("--device", "cpu", "--threads", 1, "--memory", "12MiB")
    report = check(write_model(tmp_path, programs.Hungry(), max_batch=24), flags=flags)

    batches = report["batches"]
    assert [(batch["rows"], batch["peak_bytes"] // MIB) for batch in batches] == [
        (n, n) for n in (1, 2, 4, 8)
    ]
    rates = {batch["rows"]: batch["rows"] / batch["step_seconds"] for batch in batches}
    good = [rows for rows, rate in rates.items() if rate >= 0.9 * max(rates.values())]
    assert (report["suggested_max_batch"], flagged(report)) == (good[0], {"max_batch": "warning"})
    assert "a batch of 16 runs out of the 12.0 MiB of --memory" in message(report, "max_batch")


@pytest.fixture
def translator(tmp_path):
    """Only version 10 has a start program that mixes rows."""
    for version, mixes in ((2, False), (10, True)):
        save_script(programs.Decoder(), tmp_path / f"{version}/model.pt")
        save_script(programs.Encoder(mixes), tmp_path / f"{version}/start.pt")
    write_manifest(tmp_path, programs.Decoder.tensors, program="model.pt", batch_sizes=[2, 4])
    return tmp_path


def test_newest_version_is_checked_with_its_start_program(translator):
    report = check(translator, exit_code=1)

    assert (report["version"], flagged(report)) == (10, {"rows": "error"})
    assert "[2] would be served too" in message(report, "versions")


def test_real_samples_set_the_free_dimensions(translator):
    report = check(translator, "--model-version", 2, "--inputs", "tokens=[[1,2,3,4,5],[9,9,0,0,1]]")

    assert (report["version"], report["batch_safe"], flagged(report)) == (2, True, {})
    assert "`tokens` [5]" in message(report, "shapes")
    assert [batch["rows"] for batch in report["batches"]] == [2, 4]
    assert report["naive_growth_bytes"] == 2 * 2 * 16  # The product's factor and the tanh, for two rows.


def test_package_that_refuses_one_row_is_checked_as_it_is_served(tmp_path):
    report = check(
        write_model(tmp_path, Gru(), package=package(Gru()), max_batch=4),
        "--memory",
        "64KiB",
        flags=QUICK[:4],
    )

    assert (report["format"], report["batch_safe"], len(working(report))) == ("aoti", True, 3)
    assert (report["naive_growth_bytes"], flagged(report)) == (None, {"naive_loop": "untested"})


def test_what_cannot_be_checked_is_refused_with_the_cause(tmp_path, translator):
    assert "has no version 3: it has [2, 10]" in refusal(translator, "--model-version", 3)
    assert "input `tokens`: expected 0 to 9, got 10" in refusal(translator, "--inputs", "[10]")
    (translator / "10/model.pt").write_bytes(b"")
    assert "model.toml:1" in refusal(translator)

    for name in ("a", "b"):
        (tmp_path / "many" / name).mkdir(parents=True)
        (tmp_path / "many" / name / "config.json").write_text('{"model_type": "llama"}')
    assert "expected one model, got `a`, `b`" in refusal(tmp_path / "many")
    assert "`a` is a language model" in refusal(tmp_path / "many/a")
