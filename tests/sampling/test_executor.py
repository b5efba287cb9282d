"""A seed gives the same results locally, on a thread pool and on a Dask cluster, even if a worker is killed."""

import os
import signal
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor

import pytest
from distributed import Client, LocalCluster

import frmstan as fs

DATA = fs.load_dataset("sleepstudy")
MODEL = fs.Model("Reaction ~ Days + (1 | Subject)", DATA)
SETTINGS = {"chains": 2, "draws": 100, "seed": 1, "progress": False}
pytestmark = pytest.mark.filterwarnings("ignore::frmstan.FrmstanWarning")


@pytest.fixture(scope="module")
def client(tmp_path_factory):
    """A client whose workers pin a nonexistent CmdStan, so that a fit succeeds only with the caller's settings."""
    worker_environment = {"FRMSTAN_BACKEND": "cmdstan", "FRMSTAN_CMDSTAN": "2.99"}
    with (
        LocalCluster(
            n_workers=2,
            threads_per_worker=1,
            host="127.0.0.1",
            dashboard_address=None,
            scheduler_kwargs={"dashboard": False, "dashboard_address": "127.0.0.1:0"},
            local_directory=tmp_path_factory.mktemp("dask"),
            env=worker_environment,
        ) as cluster,
        Client(cluster, set_as_default=False) as dask_client,
    ):
        yield dask_client


@pytest.mark.parametrize("arguments", [{}, {"warmup": 160}])
@pytest.mark.parametrize("rewrite", [True, False])
def test_sample_on_thread_pool_matches_local_draws(rewrite, arguments):
    model, arguments = fs.Model("Reaction ~ Days", DATA, rewrite=rewrite), SETTINGS | arguments
    with ThreadPoolExecutor(2) as pool:
        assert model.sample(executor=pool, **arguments).as_draws().equals(model.sample(**arguments).as_draws())


def test_sample_after_executor_shutdown_raises():
    pool = ThreadPoolExecutor(1)
    pool.shutdown()
    with pytest.raises(fs.FrmstanError, match="did not finish"):
        MODEL.sample(executor=pool, **SETTINGS)


@pytest.mark.slow
def test_sample_and_kfold_on_dask_cluster_match_local_results(client):
    local, remote = MODEL.sample(**SETTINGS), MODEL.sample(executor=client, **SETTINGS)
    assert remote.as_draws().equals(local.as_draws())
    assert remote.kfold(3, seed=1, executor=client).pointwise.equals(local.kfold(3, seed=1).pointwise)


@pytest.mark.slow
def test_dask_workers_use_cmdstan_pin_of_caller(client):
    with pytest.raises(fs.FrmstanError, match=r"(?s)Every fit failed.*2\.98"):
        fs.sample_many(MODEL, [DATA], executor=client, backend="auto", cmdstan="2.98", **SETTINGS)


@pytest.mark.slow
def test_sample_many_with_killed_worker_returns_all_fits(client):
    datasets = [DATA.iloc[start:] for start in range(6)]
    pid_by_worker = client.run(os.getpid)
    with ThreadPoolExecutor(1) as pool:
        batch_future = pool.submit(fs.sample_many, MODEL, datasets, executor=client, **SETTINGS)
        while not (busy_workers := [worker for worker, tasks in client.processing().items() if len(tasks) > 1]):
            assert not batch_future.done(), "the batch ended before a worker could be killed"
            time.sleep(0.005)
        killed_pid = pid_by_worker[busy_workers[0]]
        os.kill(killed_pid, signal.SIGTERM if os.name == "nt" else signal.SIGKILL)
        assert batch_future.result().summary().equals(fs.sample_many(MODEL, datasets, **SETTINGS).summary())
    assert not batch_future.result().failures and killed_pid not in client.run(os.getpid).values()


@pytest.mark.parametrize(
    "statements",
    ["print_sum_on_worker_thread(); print_sum()", "import stanli; print_sum_on_worker_thread(); print_sum()"],
)
@pytest.mark.slow
def test_stanli_on_any_thread_gives_same_draws_regardless_of_importing_thread(statements):
    script = f"""
import concurrent.futures, frmstan as fs
model = fs.Model("count ~ zAge", fs.load_dataset("epilepsy"), "negbinomial")
def print_sum():
    print(model.sample(1, 20, seed=1, progress=False).as_matrix().sum())
def print_sum_on_worker_thread():
    with concurrent.futures.ThreadPoolExecutor(1) as pool:
        pool.submit(print_sum).result()
{statements}
"""
    process = subprocess.run([sys.executable, "-c", script], capture_output=True, check=True)
    worker_thread_sum, main_thread_sum = process.stdout.split()
    assert worker_thread_sum == main_thread_sum
