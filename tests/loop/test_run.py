"""`phantomgrad run` stands in for `python`."""

import json
import os
import signal
import subprocess

import pytest
from loop.scripts import RUN, python, run, write

LOOP = """
    import sys, torch
    model = torch.nn.Linear(4, 1)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.01)

    def step(x, clear=True):
        if clear:
            optimizer.zero_grad()
        model(x).square().mean().backward()
        optimizer.step()
"""
INTROSPECTION = """
    import sys
    print(__name__, __file__, __package__, sys.argv, sys.path, sys.stdin.read())
    print("torch" in sys.modules, sorted(globals()))
    sys.exit(7)
"""


@pytest.mark.parametrize("target", [["train.py"], ["-m", "train"]])
def test_a_script_sees_what_python_would_show_it(tmp_path, target):
    write(tmp_path, INTROSPECTION)
    arguments = [*target, "--json", "-m", "--", "a b", "--help"]
    ours, plain = run(tmp_path, *arguments, given="in"), python(tmp_path, *arguments, given="in")
    assert (ours.status, ours.out) == (plain.status, plain.out)
    assert ours.status == 7


def test_a_script_with_no_backward_pass_exits_11_and_says_why(tmp_path):
    write(tmp_path, "print('done')")
    result = run(tmp_path, "train.py")
    assert (result.status, result.out) == (11, "done\n")
    assert "no backward pass" in " ".join(result.err.split())


def test_a_script_that_fails_at_once_is_said_to_have_failed(tmp_path):
    write(tmp_path, "def")
    result = run(tmp_path, "train.py")
    reasons = [entry["reason"] for entry in result.report["unchecked"]]
    assert reasons == ["train.py failed with status 1 before any backward pass"]


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        (["missing.py"], "missing.py"),
        (["python", "train.py"], "stands in for"),
        (["--html", "no/folder/report.html", "train.py"], "folder does not exist"),
        (["--sarif", "train.py", "train.py"], "overwrite"),
        (["--html", "train.py", "-m", "this"], "overwrite"),
        (["--every", "0", "train.py"], "--every"),
    ],
)
def test_wrong_usage_is_refused_before_the_script_starts(tmp_path, arguments, cause):
    write(tmp_path, "print('started')")
    result = run(tmp_path, *arguments)
    assert (result.status, result.out) == (2, "")
    assert cause in result.err


def test_a_users_own_sitecustomize_still_runs(tmp_path, monkeypatch):
    write(tmp_path, "import sys; sys.marker = 'ran'", name="sitecustomize.py")
    write(tmp_path, "import sys; print(sys.marker)")
    monkeypatch.setenv("PYTHONPATH", str(tmp_path))
    assert run(tmp_path, "train.py").out == "ran\n"


def test_workers_run_and_a_crash_keeps_its_traceback_and_the_report(tmp_path):
    ending = """
        if __name__ == "__main__":
            for x in torch.utils.data.DataLoader(torch.ones(8, 4), batch_size=2, num_workers=2):
                step(x, clear=False)
            loss = model(x).sum()
            loss.backward(), loss.backward()
    """
    write(tmp_path, LOOP, ending)
    ours, plain = run(tmp_path, "--every", "1", "train.py"), python(tmp_path, "train.py")
    assert ours.status == plain.status == 1
    assert plain.err[plain.err.index("Traceback") :] in ours.err
    assert [finding["rule"] for finding in ours.alarms] == ["stale-gradient"]
    assert ours.err.count("is left over") == 1
    assert "train.py failed with status 1" in ours.err


def test_a_chain_of_100000_operations_is_watched_and_freed(tmp_path):
    ending = """
        step(torch.ones(2, 4))
        state = model(torch.ones(4))
        for _ in range(100_000):
            state = -state
        state.backward()
        del state
        print("freed")
    """
    write(tmp_path, LOOP, ending)
    result = run(tmp_path, "--every", "2", "train.py")
    assert (result.status, result.out) == (0, "freed\n")


def test_steps_ends_a_long_job_and_fail_on_sets_the_status(tmp_path):
    ending = """
        for count in range(10**9):
            step(torch.ones(2, 4), clear=False)
            print(count)
    """
    write(tmp_path, LOOP, ending)
    result = run(tmp_path, "--steps", "5", "--fail-on", "never", "train.py")
    assert (result.status, result.out.split()) == (0, ["0", "1", "2", "3", "4"])
    assert result.report["timeline"]["watched"] == 5
    assert result.alarms


def test_stop_exits_10_at_the_first_error(tmp_path):
    write(tmp_path, LOOP, "for i in range(9): step(torch.ones(2, 4), clear=i < 4); print(i)")
    result = run(tmp_path, "--stop", "train.py")
    assert (result.status, result.out.split()) == (10, ["0", "1", "2", "3"])
    assert "before step 4 was applied" in result.err


@pytest.mark.parametrize(
    ("number", "send"),
    [(signal.SIGINT, os.killpg), (signal.SIGTERM, os.kill)],
    ids=["ctrl-c", "terminate"],
)
def test_a_signal_leaves_a_whole_report(tmp_path, number, send):
    ending = """
        import time
        for _ in range(7):
            step(torch.ones(2, 4), clear=False)
        try:
            print("waiting", flush=True)
            time.sleep(300)
        finally:
            time.sleep(1)
            print("cleaned up")
    """
    write(tmp_path, LOOP, ending)
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
    command = [*RUN, "--json", "report.json", "train.py"]
    with subprocess.Popen(
        command,
        cwd=tmp_path,
        start_new_session=True,
        preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),
        **pipes,
    ) as process:
        assert process.stdout.readline() == "waiting\n"
        assert any("error[stale-gradient]" in line for line in process.stderr)
        send(process.pid, number)
        out, _ = process.communicate()
    report = json.loads((tmp_path / "report.json").read_text())
    assert process.returncode == -number
    assert out == ("cleaned up\n" if number == signal.SIGINT else "")
    assert (report["timeline"]["watched"], report["unchecked"]) == (7, [])


@pytest.mark.parametrize("send", [os.killpg, os.kill], ids=["ctrl-c", "kill"])
def test_a_script_that_uses_asyncio_gets_one_interrupt(tmp_path, send):
    script = """
        import asyncio, signal

        async def main():
            got = []
            asyncio.get_running_loop().add_signal_handler(signal.SIGINT, got.append, "interrupt")
            print("waiting", flush=True)
            while not got:
                await asyncio.sleep(0.05)
            await asyncio.sleep(1.5)
            print(*got)

        asyncio.run(main())
    """
    write(tmp_path, script)
    with subprocess.Popen(
        [*RUN, "train.py"],
        cwd=tmp_path,
        start_new_session=True,
        preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),
        stdout=subprocess.PIPE,
        text=True,
    ) as process:
        assert process.stdout.readline() == "waiting\n"
        send(process.pid, signal.SIGINT)
        assert process.communicate()[0] == "interrupt\n"


def test_an_installed_command_is_run_like_a_script(tmp_path):
    result = run(tmp_path, "pytest", "--version")
    assert (result.status, result.out.split()[0]) == (11, "pytest")


def test_a_forked_worker_knows_its_optimizer_and_is_a_step_only_if_it_trains(tmp_path):
    ending = """
        def work(steps):
            for _ in range(steps):
                step(torch.ones(2, 4))
            torch.ones(2).add_(1)

        if __name__ == "__main__":
            for steps in (3, 0, 0):
                forking = torch.multiprocessing.get_context("fork")
                worker = forking.Process(target=work, args=[steps])
                worker.start()
                worker.join()
    """
    write(tmp_path, LOOP, ending)
    result = run(tmp_path, "train.py")
    assert (result.status, result.report["unchecked"]) == (0, []), result.err
    assert result.report["timeline"]["watched"] == 3


def test_a_recorded_step_pickles_warns_and_frees_as_it_does_under_python(tmp_path):
    ending = """
        import copy, gc, pickle, warnings, weakref

        if __name__ == "__main__":
            print(gc.isenabled(), sys.getprofile(), sys.gettrace(), len(warnings.filters))
            for _ in range(4):
                warnings.warn("only once")
                float(model(torch.ones(4)))
                step(torch.ones(2, 4))
            wrapped = [torch.Tensor.numpy, torch.Tensor.tolist, torch.nn.Parameter.detach]
            wrapped += [torch.frombuffer, torch.nn.utils.clip_grad_norm_, torch.nn.Module.train]
            wrapped += [torch.distributed.destroy_process_group]
            print([f.__name__ for f in pickle.loads(pickle.dumps(wrapped))])
            print(type(pickle.loads(pickle.dumps(optimizer))), type(copy.deepcopy(optimizer)))
            options = {"multiprocessing_context": "spawn", "collate_fn": torch.Tensor.numpy}
            print(*torch.utils.data.DataLoader(torch.ones(1, 2), None, num_workers=1, **options))
            weight = weakref.ref(model.weight)
            gradient = weakref.ref(model.weight.grad)
            del model, optimizer
            gc.collect()
            print(weight(), gradient())
    """
    write(tmp_path, LOOP, ending)
    ours, plain = run(tmp_path, "--every", "1", "train.py"), python(tmp_path, "train.py")
    assert (ours.status, ours.out) == (plain.status, plain.out), ours.err
    assert plain.out.endswith("None None\n")
    assert plain.err.count("UserWarning") == 2
    assert ours.err.startswith(plain.err)
    assert ours.err.count("UserWarning") == 2


def test_a_killed_script_leaves_its_findings_and_says_what_is_missing(tmp_path):
    ending = """
        import os
        for _ in range(7):
            step(torch.ones(2, 4), clear=False)
        os.kill(os.getpid(), 9)
    """
    write(tmp_path, LOOP, ending)
    result = run(tmp_path, "train.py")
    assert (result.status, len(result.alarms)) == (137, 1)
    assert "killed" in result.report["unchecked"][0]["reason"]
