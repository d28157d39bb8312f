"""Each example, exported by its own script, served, and compared with its own library's result."""

import importlib.util
import re
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import psutil
import pytest
import torch
import xarray
from harness import BINARY, ROOT, Server
from server.ensembles import member_seed
from server.memory_limit import peak_bytes
from server.oracle import normal_noise


def script(example, name):
    path = ROOT / "examples" / example / f"{name}.py"
    spec = importlib.util.spec_from_file_location(f"{example}_{name}", path)
    sys.modules[spec.name] = module = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module


def served(example, model, **options):
    @pytest.fixture(scope="module")
    def fixture(models):
        script(example, "export").export(models / model, **options)
        with Server(models / model) as server:
            yield server

    return fixture


@pytest.fixture(scope="module")
def models(tmp_path_factory):
    return tmp_path_factory.mktemp("models")


chronos = served("forecast", "chronos")
frames = served("frames", "frames", tune=False)
lstm = served("lstm", "lstm")
t5 = served("t5", "t5")
embeddings = served("embeddings", "embeddings")


@pytest.fixture
def printed_by_client(monkeypatch, capsys):
    def run(example, server, *flags):
        monkeypatch.setattr(sys, "argv", ["client.py", "--target", server.target, *flags])
        capsys.readouterr()
        script(example, "client").main()
        return capsys.readouterr().out

    return run


@pytest.mark.filterwarnings("ignore:We recommend keeping prediction length")
@pytest.mark.parametrize("known", [2200, 300], ids=["longer than the context", "padded by the server"])
def test_forecast_equals_the_chronos_pipeline(chronos, known):
    from chronos import ChronosBoltPipeline
    from statsmodels.datasets import co2

    history = co2.load_pandas().data["co2"].to_numpy(np.float32)[:known]
    pipeline = ChronosBoltPipeline.from_pretrained("amazon/chronos-bolt-tiny")
    expected = pipeline.predict(torch.tensor(history), prediction_length=500)[0]

    actual = script("forecast", "client").forecast(chronos.client(), "chronos", history, 500)

    np.testing.assert_allclose(actual, expected, rtol=1e-5)


def test_demo_prints_a_sound_forecast_and_stops_its_server(chronos, models):
    demo = subprocess.run(
        [sys.executable, ROOT / "examples/demo.py", BINARY, models],
        capture_output=True,
        text=True,
        timeout=300,
    )

    assert demo.returncode == 0, demo.stderr
    assert "2001-12-29" in demo.stdout
    assert float(re.search(r"Mean error (\S+) ppm", demo.stdout)[1]) < 2
    command = ["serve", str(models / "chronos")]
    serving = [p.pid for p in psutil.process_iter(["cmdline"]) if (p.info["cmdline"] or [])[1:3] == command]
    assert serving == [chronos.pid]


def test_demo_shows_why_the_server_did_not_start(tmp_path):
    (tmp_path / "chronos").mkdir()
    (tmp_path / "chronos/model.toml").write_text("programme = 1\n")

    demo = subprocess.run(
        [sys.executable, ROOT / "examples/demo.py", BINARY, tmp_path],
        capture_output=True,
        text=True,
        timeout=60,
    )

    assert demo.returncode == 1
    assert "programme" in demo.stderr


def test_frames_equal_the_hand_written_loop(frames):
    first = np.random.default_rng(0).normal(size=(3, 1, 32, 32)).astype(np.float32)
    model, window, expected = script("frames", "export").Ripples(), list(torch.tensor(first)[:, None]), []
    with torch.no_grad():
        for _ in range(30):
            window = [*window[1:], model({"frames": window})["frame"]]
            expected.append(window[-1][0])

    streamed = dict(script("frames", "client").stream_frames(frames.client(), "frames", first, 30, every=10))

    assert list(streamed) == [9, 19, 29]
    for step, frame in streamed.items():
        np.testing.assert_allclose(frame, expected[step], atol=1e-3)


def test_frames_client_draws_three_frames(frames, printed_by_client):
    assert re.findall(r"step (\d+)", printed_by_client("frames", frames)) == ["11", "23", "35"]


@pytest.fixture(scope="module")
def large_frames(models):
    with pytest.MonkeyPatch.context() as patch:
        folder = models / "large/frames"
        patch.setattr(sys, "argv", ["export.py", str(folder), "--side", "256", "--format", "torchscript"])
        script("frames", "export").main()
    with Server(folder) as server:
        yield server


def test_eight_rows_of_large_frames_equal_the_hand_written_loop(large_frames):
    first = np.random.default_rng(0).normal(size=(8, 3, 1, 256, 256)).astype(np.float32)
    model, window, expected = script("frames", "export").Ripples(), list(torch.tensor(first).unbind(1)), []
    with torch.no_grad():
        for _ in range(12):
            window = [*window[1:], model({"frames": window})["frame"]]
            expected.append(window[-1])

    stream = script("frames", "client").stream_frames
    streamed = dict(stream(large_frames.client(), "frames", first, 12, every=4))

    assert list(streamed) == [3, 7, 11]
    for step, frame in streamed.items():
        np.testing.assert_allclose(frame, expected[step], atol=1e-4)


def test_large_frames_roll_out_in_flat_memory(large_frames):
    example, client = script("frames", "client"), large_frames.client()
    first = example.splash(8, 256)

    def peak_after(steps):
        assert len(list(example.stream_frames(client, "frames", first, steps, every=steps))) == 1
        return peak_bytes(large_frames)

    short = peak_after(10)
    # Keeping a frame from each step would add 200 MiB.
    assert peak_after(100) - short < 64 * 2**20


def test_frames_client_draws_large_frames_at_a_terminals_width(large_frames, printed_by_client):
    printed = printed_by_client("frames", large_frames, "--side", "256", "--rows", "2")
    assert re.findall(r"step (\d+)", printed) == ["95", "191", "287"]
    assert max(map(len, printed.splitlines())) == 64


def test_lstm_sequences_stepped_side_by_side_equal_one_pass_over_each(lstm):
    waves = torch.sin(torch.arange(20)[:, None] * torch.tensor([0.3, 0.5, 0.7]))
    model = script("lstm", "export").train()
    with torch.no_grad():
        expected = model.head(model.lstm(waves[..., None])[0])[..., 0]

    predict, client = script("lstm", "client").predict, lstm.client()
    with ThreadPoolExecutor() as pool:
        actual = list(pool.map(lambda wave: list(predict(client, "lstm", wave)), waves.T.tolist()))

    np.testing.assert_allclose(actual, expected.T, atol=1e-4)


def test_lstm_client_ends_close_to_the_wave(lstm, printed_by_client):
    _, predicted, actual = map(float, printed_by_client("lstm", lstm).splitlines()[-1].split())
    assert predicted == pytest.approx(actual, abs=0.15)


def test_t5_equals_generate(t5):
    from transformers import AutoTokenizer, T5ForConditionalGeneration

    example = script("t5", "client")
    tokenizer = AutoTokenizer.from_pretrained("google-t5/t5-small")
    model = T5ForConditionalGeneration.from_pretrained("google-t5/t5-small")
    long_text = "summarize: " + "The river rose overnight and the town moved its market to the hill. " * 4
    prompts = [tokenizer.encode(text) for text in [*example.PROMPTS, long_text]]
    expected = [model.generate(torch.tensor([ids]), max_new_tokens=128)[0, 1:].tolist() for ids in prompts]
    assert len(prompts[-1]) > 32, "one prompt must be padded to another size than the rest"

    client = t5.client()
    with ThreadPoolExecutor() as pool:
        assert list(pool.map(lambda ids: example.generate(client, "t5", ids), prompts)) == expected


def test_t5_client_translates(t5, printed_by_client):
    assert "Das Haus ist wunderbar." in printed_by_client("t5", t5)


def test_embeddings_equal_sentence_transformers(embeddings):
    from sentence_transformers import SentenceTransformer

    example = script("embeddings", "client")
    texts = ["", *example.SENTENCES, "A text that is longer than the model reads. " * 40]
    expected = SentenceTransformer("sentence-transformers/all-MiniLM-L6-v2", device="cpu").encode(texts)

    np.testing.assert_allclose(example.embed(embeddings.client(), "embeddings", texts), expected, atol=1e-5)


def test_embeddings_client_ranks_the_weather_first(embeddings, printed_by_client):
    assert "heavy rain" in printed_by_client("embeddings", embeddings).splitlines()[1]


def test_smoke_goes_on_after_a_kill_as_the_eager_loop_would(tmp_path):
    example, side, members, steps = script("smoke", "export"), 32, 4, 400
    example.export(tmp_path / "smoke", side, format="torchscript")
    flags = ["--binary", BINARY, "--members", str(members), "--steps", str(steps)]
    command = [sys.executable, ROOT / "examples/smoke/run.py", tmp_path / "smoke", tmp_path / "out", *flags]
    done = subprocess.run(command, capture_output=True, text=True, check=False)
    assert done.returncode == 0, done.stdout + done.stderr
    assert "killed" in done.stdout and (tmp_path / "out/smoke.png").stat().st_size

    module, seeds = example.Plume(side), [member_seed(1, 0, member) for member in range(members)]
    smoke, wind = torch.zeros(members, side, side), torch.zeros(members, 2)
    for position in range(steps):
        gust = torch.tensor(np.stack([normal_noise(seed, position, "gust", 2) for seed in seeds]))
        smoke, wind = module(smoke, wind, gust).values()
    saved = xarray.open_zarr(tmp_path / "out/second.zarr")["density:q0.9"][0, -1]
    np.testing.assert_allclose(saved, np.quantile(smoke, 0.9, 0), rtol=1e-3, atol=1e-5)
