"""Training and saved runs on a machine with GPUs, which is imitated."""

import copy
import dataclasses
import json
import math
from pathlib import Path

import matplotlib.pyplot as plt
import numpy as np
import pandas as pd
import pytest
import torch
from torch import distributed, nn

import cnf
from cnf.config.loading import load_config
from cnf.experiment.job import prepare
from cnf.objectives.distributed import SINGLE_PROCESS
from cnf.training.distributed import _backend, join
from cnf.training.schedule import Budget
from tests.devices import OperationCounter
from tests.imitated_cuda import imitated_cuda
from tests.triton_interpreter import DEVICE, needs_triton, triton_kernel

pytestmark = pytest.mark.filterwarnings("ignore::cnf.Notice", "error:Training on the CPU")


class Field(nn.Module):
    def __init__(self):
        super().__init__()
        self.layer, self.frequencies = nn.Linear(2, 2), torch.tensor([1.0, 2.0])

    def forward(self, t, z):
        return self.layer((self.frequencies * z).sin()) * (1 + t)


def energy(flow, batch):
    x, log_prob = flow.rsample_and_log_prob(batch.size, generator=batch.generator)
    return (x.square().sum(-1) + log_prob).mean()


def rich_table():
    rng = np.random.default_rng(0)
    columns = {"a": rng.normal(size=200), "b": rng.poisson(4, 200) + 1, "w": rng.random(200)}
    return pd.DataFrame(columns | {"site": rng.choice(["north", "south"], 200)})


TOY = {"toy": "moons", "rows": 200}
RICH = {"path": rich_table(), "context": ["site"], "weights": "w", "dequantize": True}
DRIFT = {"kind": "ornstein_uhlenbeck", "matrix": [[1, 1], [-1, 1]]}
EVOLVING = {"kind": "fokker_planck", "drift": DRIFT, "diffusion": [0.5, 0.2], "time_points": 1}
DESCENTS = {
    "likelihood": {"data": TOY, "objective": {"warm_start": 0}},
    "weights, context and a grid": {"data": RICH, "model": {"transform": {"positive": ["b"]}}},
    "flow matching": {"data": TOY, "objective": "flow_matching"},
    "paired": {
        "data": RICH,
        "objective": {"kind": "flow_matching", "pairing": "optimal_transport"},
    },
    "a mixture for a base": {
        "data": TOY,
        "model": {"base": {"kind": "mixture", "means": [[0, 1], [1, 0]]}},
    },
    "own field": {"data": TOY, "model": {"field": Field}, "trace": "hutchinson"},
    "own loss": {"model": {"dim": 2}, "objective": {"kind": "own", "loss": energy}},
    "Fokker-Planck": {"model": {"dim": 2}, "objective": EVOLVING},
    "ground state": {
        "model": {"dim": 2},
        "objective": {"kind": "ground_state", "potential": "harmonic", "masses": [1, 2]},
    },
    "reverse KL": {
        "model": {"dim": 2},
        "objective": {
            "kind": "reverse_kl",
            "target": {"kind": "mixture", "means": [[0, 1], [1, 0]], "scale": 1},
        },
    },
}
# Their steps copy constants to the device, and a Slater base's sampler reads from it.
PARTICLES = {
    "electrons": {
        "model": {"shape": [2, 2], "field": "pairs", "base": {"kind": "slater", "up": 2}},
        "objective": {
            "kind": "ground_state",
            "potential": {"kind": "particles", "charges": -1, "omega": 1, "nuclei": [[0, 1]]},
        },
    },
    "a Boltzmann density": {
        "model": {"shape": [2, 2], "field": "pairs"},
        "objective": {
            "kind": "reverse_kl",
            "target": {"kind": "boltzmann", "energy": {"kind": "particles", "omega": 1}},
            "population": 64,
        },
    },
}
GAUSS_NEWTON = {
    name: {
        "model": {"dim": 1, "t1": 0.1, "hidden": [4]},
        "objective": {"kind": "fokker_planck", "drift": "ornstein_uhlenbeck", "diffusion": 0.5}
        | {"method": "gauss_newton", "stationary": name == "stationary"},
        "train": {"effort": 0.01, "steps": 2, "evaluation_samples": 16, "figures": False},
    }
    for name in ("marching", "stationary")
}


def small(config, **train):
    model = config.get("model", {})
    train = {"steps": 2, "batch_size": 16, "evaluation_samples": 32, "figures": False} | train
    model = {"t1": 0.1} | model  # over which a converged solver takes few steps
    return config | {
        "model": model if "field" in model else {"hidden": [4], "time_degree": 1} | model,
        "solver": {"method": "midpoint", "steps": 1},
        "train": train,
    }


def descent_of(config):
    job = prepare(load_config(config), Budget(None, None), SINGLE_PROCESS, Path(), None)
    return job.trainer


@pytest.fixture(autouse=True)
def _little_work(monkeypatch):
    """The imitation makes every operation several times slower."""
    monkeypatch.setattr("cnf.objectives.base._VALIDATION_SAMPLES", 16)
    monkeypatch.setattr("cnf.training.stationary._PARTICLES", 600)
    monkeypatch.setattr("cnf.training.stationary._CHECKED", 64)
    monkeypatch.setattr("cnf.objectives.equilibrium._STEP_BUDGET", 60)


@pytest.fixture
def gpu():
    with imitated_cuda() as machine:
        yield machine


@pytest.mark.parametrize(
    "mistake",
    [
        lambda x: x + torch.ones(2),
        lambda x: x.sin().numpy(),
        lambda x: np.asarray(x),
        lambda x: torch.ones(2)[x.long()],
        lambda x: torch.stack([x[0], torch.tensor(1.0)]),
        lambda x: nn.Linear(2, 2)(x),
        lambda x: x * x.to("cuda:1"),
        lambda x: x.normal_(generator=torch.Generator()),
        lambda x: torch.randn(2, generator=torch.Generator("cuda")),
        lambda x: torch.Generator("cuda").set_state(torch.Generator().get_state()),
        lambda x: cnf.laplacian(lambda u: (u * u * torch.ones(2)).sum(1), x[None]),
    ],
)
def test_the_imitation_refuses_what_cuda_does(gpu, mistake):
    x = copy.deepcopy(nn.Linear(1, 2).cuda()).bias.detach() * torch.tensor(0.0)
    assert x[torch.arange(2)].is_cuda
    with pytest.raises((RuntimeError, TypeError)):
        mistake(x)


@pytest.mark.parametrize("name", DESCENTS | PARTICLES | GAUSS_NEWTON)
def test_auto_trains_on_the_gpu_and_the_cpu_finds_the_same_density(name):
    config, rows = GAUSS_NEWTON.get(name) or small((DESCENTS | PARTICLES)[name]), rich_table()[:5]
    rows = rows.assign(x1=rows.a, x2=rows.w, x3=-rows.w, x4=rows.a / 2)
    with imitated_cuda():
        run = cnf.train(config)
        log_prob = run.log_prob(rows).numpy()
    assert (run.metrics["device"], run.config["device"]) == ("cuda", "auto")
    opened = cnf.Run.open(run.folder, field=Field if name == "own field" else None)
    assert log_prob == pytest.approx(opened.log_prob(rows).numpy(), abs=1e-4)


# The audit of a user's field, and the times that the steps land on, which cost less as numbers.
FLOWS_READS = {"own field": 1, "Fokker-Planck": 1}


@pytest.mark.parametrize("name", DESCENTS)
def test_a_step_reads_only_its_loss_and_copies_nothing(gpu, name):
    descent = descent_of(small(DESCENTS[name])).descent
    descent.step(0.01, 0.9)
    gpu.transfers.clear()
    for _ in range(15):  # into the next epoch
        descent.step(0.01, 0.9)
    assert (+gpu.transfers).keys() <= {"tolist", "__bool__"}
    assert gpu.transfers.total() == 15 * (1 + FLOWS_READS.get(name, 0))


@needs_triton
@pytest.mark.parametrize(
    "data", [TOY, RICH, {"path": np.random.default_rng(0).normal(size=(2000, 20))}], ids=range(3)
)
def test_a_default_step_on_a_table_takes_at_most_200_launches_whatever_the_solvers_steps(data):
    counts = []
    with triton_kernel(run=False) as launches, pytest.MonkeyPatch.context() as patch:
        patch.setattr(math, "isfinite", lambda value: True)  # The kernels have written nothing.
        trainer = descent_of({"data": data, "device": DEVICE})
        trainer.schedule.progress = 0.5
        for steps in (1, 100):
            trainer.flow.solver = dataclasses.replace(trainer.flow.solver, steps=steps)
            trainer._take_step(0.5)
            launches.clear()
            with OperationCounter() as counter:
                trainer._take_step(0.5)
            assert launches.count("forward") == 1
            counts.append(counter.launches + len(launches))
    assert trainer.skipped_steps == 0
    assert counts[0] == counts[1] <= 200


def test_the_calls_of_the_notebooks_on_tables_run_unchanged(gpu):
    table, seen = rich_table(), []
    config = small({"data": RICH}, figures=True)
    run = cnf.train(config, callback=lambda row, flow: seen.append(flow))
    assert (run.folder / "density.png").exists()
    for each in (run, cnf.Run.open(run.folder, "auto")):
        gpu.used.clear()
        assert np.isfinite(
            each.log_prob(table).numpy() - each.derivatives(table).score.numpy().T
        ).all()
        assert gpu.used
    first, again = (run.sample(1, context=table, generator=torch.manual_seed(1)) for _ in range(2))
    assert first.equals(again)
    assert run.evaluate(table)["rows"] == len(table)
    draws = run.sample(2, context=table[:3], generator=torch.manual_seed(1))
    assert (run.log_prob(draws).reshape(3, 2) - run.log_prob(table[:3])[:, None]).isfinite().all()
    cnf.plots.pairs(table, first)
    cnf.plots.density(run, context=table.iloc[0], resolution=5)
    cnf.plots.density(run, context={"site": "north"}, resolution=5)
    plt.close("all")
    x, context = run.encode(table)
    own = cnf.CNF(cnf.MLP(2, (4,), context_dim=2), 2, transform=cnf.ColumnTransform.fit(x))
    for flow in (own, run.flow, seen[-1]):
        assert flow.log_prob(x[:2], context=context[:2]).detach().numpy().shape == (2,)


def test_the_calls_of_the_notebooks_on_equations_run_unchanged(gpu):
    objective = {"kind": "fokker_planck", "drift": lambda t, x: x - x**3, "diffusion": 0.1}
    model = {"dim": 1, "t1": 0.05, "base": {"kind": "gaussian", "mean": 0.15, "scale": 0.4}}
    run = cnf.train(small({"model": model, "objective": objective}, figures=True))
    assert run.metrics["device"] == "cuda"
    assert (run.folder / "density.png").exists()
    cnf.plots.training_curves(run)
    cnf.plots.trajectories(run, 3)
    cnf.plots.density_over_time(run, [0, 0.05], limits=(-2, 2), resolution=5)
    plt.close("all")
    assert np.stack([run.log_prob(np.zeros((2, 1)), t=t).exp() for t in (0, 0.05)]).all()
    assert (run.flow.sample(5)[:, 0] - torch.randn(5)).isfinite().all()


def test_a_run_starts_from_an_earlier_one_or_from_a_distribution_on_the_cpu(gpu):
    earlier = str(cnf.train(small({"data": TOY})).folder)
    bases = {"kind": "run", "path": earlier}, torch.distributions.Normal(torch.zeros(2), 1.0)
    configs = [small({"data": TOY, "model": {"base": base}}) for base in bases]
    for config in (*configs, small({"data": TOY}, init=earlier)):
        run = cnf.train(config)
        assert run.metrics["device"] == "cuda"
        x = torch.tensor(run.sample(2).to_numpy())
        torch.testing.assert_close(
            run.log_prob(x).float(), run.flow.log_prob(x.float()), atol=1e-3, rtol=0
        )


def test_an_estimator_trains_there_and_answers_in_arrays(gpu, frame):
    density = cnf.FlowDensity(model={"hidden": [4]}, train={"steps": 2}).fit(frame)
    assert gpu.used
    assert np.isfinite(density.score_samples(frame[:3]) + density.sample(3).T).all()


def test_a_named_device_holds_the_flow_and_the_results(gpu, frame, quick):
    run = cnf.train(quick(device="cuda", train={"steps": 2, "figures": False}))
    assert run.config["device"] == "cuda"
    x, generator = run.encode(frame)[0], torch.Generator("cuda")
    assert all(u.is_cuda for u in (run.log_prob(frame), run.flow.log_prob(x)))
    assert len(run.sample(3, generator=generator)) == 3
    assert cnf.load(run.folder, "auto").sample(1).is_cuda


CENTRE = torch.tensor([1.0, 2.0])
FOR_THE_CPU = {
    "objective.target": {"kind": "reverse_kl", "target": lambda x: -(x - CENTRE).square().sum(1)},
    "objective.loss": {
        "kind": "own",
        "loss": lambda flow, batch: flow.log_prob(
            torch.randn(2, 2, generator=batch.generator)
        ).sum(),
    },
}


@pytest.mark.parametrize("key", FOR_THE_CPU)
def test_code_that_holds_cpu_tensors_trains_on_the_cpu_unless_cuda_is_named(key):
    config = small({"model": {"dim": 2}, "objective": FOR_THE_CPU[key]})
    expected = (cnf.train(config).folder / "weights.safetensors").read_bytes()
    with imitated_cuda():
        with pytest.warns(cnf.Notice, match=f"on the CPU, because on the GPU {key}"):
            run = cnf.train(config)
        with pytest.raises(cnf.InputError, match=key):
            cnf.train(config | {"device": "cuda"})
    assert (run.folder / "weights.safetensors").read_bytes() == expected


@pytest.mark.parametrize("name", ["paired", "reverse KL", "marching"])
def test_a_training_resumes_on_the_other_device_and_back(gpu, name, monkeypatch):
    monkeypatch.setattr("cnf.experiment.train.write_report", lambda at, job: job.open_run(at))
    config = copy.deepcopy(GAUSS_NEWTON.get(name) or small(DESCENTS[name], validate_every=1))
    config["train"] |= {"steps": 40} if name in DESCENTS else {"steps": None, "effort": 0.02}
    config["model"]["t1"], rows = 1.0 if name in GAUSS_NEWTON else 0.1, 0
    for device in ("cpu", "cuda", "cuda", "cpu"):
        stops = iter([rows > 0, True])
        options = {"resume": True, "callback": lambda *_, stops=stops: next(stops)}
        run = cnf.train(config | {"device": device}, "run", **options)
        assert len(run.history) > rows
        assert run.metrics["device"] == device
        assert run.history.step.is_monotonic_increasing
        rows = len(run.history)
        if not run.metrics["stopped_by_callback"]:
            break
    assert rows > 2


def test_after_a_move_the_best_weights_compete_on_the_new_devices_samples(gpu):
    config = small(DESCENTS["reverse KL"], steps=3)
    before = descent_of(config | {"device": "cpu"})
    before.fit(lambda *_: None, lambda trainer, now: None, lambda: False)
    after = descent_of(config)
    after.load_state_dict(before.state_dict())
    after.revalidate()
    assert after.validator.best_loss == after.evaluate(gap=False).loss != before.validator.best_loss


def test_the_commands_take_a_device_and_solve_many_rows_at_once(cli, saved, monkeypatch):
    table = pd.read_csv("table.csv").sample(2500, replace=True, random_state=0)
    table.to_csv("long.csv", index=False)
    sizes, log_prob = [], cnf.CNF.log_prob
    cli("log-prob saved long.csv --out cpu.csv")
    expected = json.loads(cli("evaluate saved table.csv --json").out)

    def counting(flow, x, **given):
        sizes.append((len(x), x.device.type))
        return log_prob(flow, x, **given)

    with imitated_cuda(), monkeypatch.context() as patch:
        patch.setattr(cnf.CNF, "log_prob", counting)
        cli("log-prob saved long.csv --out gpu.csv --device cuda")
        assert sizes == [(2500, "cuda")]
        found = json.loads(cli("evaluate saved table.csv --json --device auto").out)
        cli("derivatives saved table.csv --out derivatives.csv --device cuda")
        cli("sample saved -n 150 --context table.csv --seed 1 --out new.csv --device cuda:0")
        assert "no device cuda:1" in cli("plot saved --device cuda:1", 1).err
        Path("toy.yaml").write_text(json.dumps(small({"data": TOY, "device": "cpu"})))
        cli("train toy.yaml --out toy --device cuda")
    assert cnf.Run.open("toy").metrics["device"] == "cuda"
    assert found == pytest.approx(expected, abs=1e-4)
    pd.testing.assert_frame_equal(pd.read_csv("gpu.csv"), pd.read_csv("cpu.csv"), atol=1e-4)


def test_mps_is_refused_for_its_want_of_float64(cli, saved, quick):
    for call in (lambda: cnf.train(quick(device="mps")), lambda: cnf.load(saved, "mps")):
        with pytest.raises(cnf.InputError, match="mps has no float64"):
            call()


@pytest.mark.parametrize(("gpus", "expected"), [(4, 3), (2, 1), (1, 0)])
def test_a_process_of_a_sweep_takes_its_own_gpu(gpus, expected, monkeypatch):
    launch = {"RANK": "3", "LOCAL_RANK": "3", "WORLD_SIZE": "4", "MASTER_ADDR": "localhost"}
    for name, value in launch.items():
        monkeypatch.setenv(name, value)
    monkeypatch.setattr("cnf.training.distributed._all_request", lambda request: False)
    with imitated_cuda(gpus) as machine:
        run = cnf.train(small({"data": TOY}))
        assert join("cuda:0", "alone")[1] == torch.device("cuda:0")
    assert machine.used == {torch.device("cuda", expected)}
    assert run.config["device"] == "auto"


@pytest.mark.parametrize(("other", "expected"), [(1, "cpu:gloo,cuda:nccl"), (0, "gloo")])
def test_processes_that_share_a_gpu_do_without_nccl(other, expected, monkeypatch):
    store = distributed.HashStore()
    monkeypatch.setattr("cnf.training.distributed._launchers_store", lambda: (store, 2))
    monkeypatch.setattr(distributed, "is_nccl_available", lambda: True)
    monkeypatch.setenv("RANK", "1")
    store.set("cnf/devices/None/0", "")  # so that the second need not wait for the first
    _backend(torch.device("cuda", other))
    monkeypatch.setenv("RANK", "0")
    assert _backend(torch.device("cuda", 0)) == expected
