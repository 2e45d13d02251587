"""Builds Stepwell for the GPU at hand, and tests and times it there. It needs no network.

Run `.ci/gpu-check --gather` once beforehand, on any machine that has one.
"""

import argparse
import functools
import os
import re
import shlex
import shutil
import signal
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import NamedTuple

from isolation import Case, Logs, Result, run_cases

HERE = Path(__file__).resolve().parent
ROOT = HERE.parents[1]
KIT, BUILD, SITE = ROOT / "build/gpu-kit", ROOT / "build/gpu/cmake", ROOT / "build/gpu/site"
PYTHON = sys.executable
HEADERS = (
    "nlohmann_json/include",
    "tvm_ffi/include/dlpack",
    "pyarrow/include/arrow/vendored/xxhash",
)


class Stage(NamedTuple):
    seconds: float
    each: float  # Seconds for one case.
    is_parallel: bool = True
    also: tuple[str, ...] = ()  # Modules of tests beside the one of its own name.


# In their order. A benchmark needs the GPU to itself.
STAGES = {
    "build": Stage(300, 300, is_parallel=False),
    "bits": Stage(100, 80, also=("masters",)),
    "bench": Stage(180, 60, is_parallel=False),
    "streams": Stage(60, 40, also=("settings",)),
    "cpp": Stage(60, 60),
    "training": Stage(90, 70),
    "jobs": Stage(90, 70),
    "memory": Stage(40, 40, is_parallel=False),
    "sanitizers": Stage(180, 120),
}
# For each tool of compute-sanitizer, the tests that reach what it looks for.
SANITIZED = {
    "memcheck": (
        "fp32",
        "fp64",
        "16_bits_with",
        "sparse_rows",
        "thousand",
        "resuming",
        "operators",
        "average",
        "muon",
        "adafactor",
        "spike",
    ),
    "racecheck": ("combined", "muon", "adafactor"),
    "synccheck": ("combined", "sparse_rows", "spike"),
}


def requirements():
    listed = re.search(r"(?ms)^requires = \[(.*?)\]", (ROOT / "pyproject.toml").read_text())
    return [name for name in re.findall('"(.*?)"', listed[1]) if "scikit-build" not in name]


def gather():
    """Puts the build's requirements into KIT. None of what it keeps depends on the platform."""
    with tempfile.TemporaryDirectory() as folder:
        install = [PYTHON, "-m", "pip", "install", "--quiet", "--no-deps", "--no-compile"]
        subprocess.run([*install, "--target", folder, *requirements()], check=True)
        shutil.rmtree(KIT, ignore_errors=True)
        for part in ("nanobind", *HEADERS):
            shutil.copytree(Path(folder, part), KIT / part)
    size = sum(file.stat().st_size for file in KIT.rglob("*") if file.is_file())
    print(f"Take {KIT.relative_to(ROOT)} ({size / 2**20:.1f} MiB) along with the sources.")


def python_case(name, code, *arguments):
    return Case(name, [PYTHON, "-c", code, *arguments])


def printed_by(code):
    """The lines that some Python code prints, if it ends well."""
    results = []
    run_cases([python_case("listing", code)], results.append, seconds=60, each=60)
    if not results[0].is_good:
        raise ChildProcessError(results[0])
    return re.findall(r"^found (.*)$", results[0].output, re.MULTILINE)


def build_cases(rehearse):
    card = "(9, 0)" if rehearse else "torch.cuda.get_device_capability()"
    (architecture,) = printed_by(f"import torch; print('found %d%d' % {card})")
    shutil.rmtree(SITE, ignore_errors=True)
    made = shutil.ignore_patterns("*.so", "*.pyi", "_build.py", "__pycache__")
    shutil.copytree(ROOT / "python/stepwell", SITE / "stepwell", ignore=made)
    options = {
        "Python_EXECUTABLE": PYTHON,
        "STEPWELL_BUILD_PYTHON": "ON",
        "STEPWELL_CUDA": "ON",
        "CMAKE_CUDA_ARCHITECTURES": f"{architecture}-real",
        "CMAKE_CUDA_FLAGS": "-lineinfo " + os.environ.get("CUDAFLAGS", ""),  # For the sanitizers.
    }
    defines = [f"-D{name}={value}" for name, value in options.items()]
    describe = (
        "import sys, torch, stepwell.optim; print(sys.version, torch.__version__, stepwell.info());"
        "assert stepwell.__file__.startswith(sys.argv[1]), 'an editable install hides this build'"
    )
    return [
        Case("configure", ["cmake", "-G", "Ninja", "-S", ROOT, "-B", BUILD, *defines]),
        Case("compile", ["cmake", "--build", BUILD, "--", "-k", "0"]),
        Case("install", ["cmake", "--install", BUILD, "--prefix", SITE]),
        python_case("import", describe, SITE),
    ]


def test_cases(stage, rehearse):
    stand_in = {"training": "Rehearsed", "jobs": "Rehearsed", "memory": "Real"}  # The last skips.
    kind = stand_in.get(stage, "Simulated") if rehearse else "Real"
    modules = [f"test_gpu_{name}" for name in (stage, *STAGES[stage].also)]
    tests = printed_by(
        "import importlib, unittest\n"
        f"for module in {modules}:\n"
        f"    tests = importlib.import_module(module).{kind}\n"
        "    for name in unittest.TestLoader().getTestCaseNames(tests):\n"
        f"        print('found', module + '.{kind}.' + name)"
    )
    return [Case(test.split(".")[-1], [PYTHON, "-m", "unittest", "-v", test]) for test in tests]


def cpp_cases(rehearse):
    program = BUILD / "from_cpp"
    headers = [f"-I{ROOT / 'include'}", f"-I{BUILD / 'generated'}"]
    sources = [HERE / "from_cpp.cu", BUILD / "libstepwell.a"]
    build = ["nvcc", "-std=c++20", *headers, *sources, "-Xcompiler=-fopenmp", "-o", program]
    script = shlex.join(map(str, build)) + ("" if rehearse else f" && {shlex.quote(str(program))}")
    return [Case("from_cpp", ["sh", "-c", script])]


def bench_cases(rehearse):
    start = "import sys; from benchmarks import gpu\n"
    titles = printed_by(start + "for case in gpu.CASES: print('found', case.title)")
    code = (
        start
        + "print(gpu.HEADER, gpu.row(gpu.CASES[int(sys.argv[1])], 0.5, sys.argv[2]), sep='\\n')"
    )
    cases = [python_case(t, code, i, "cpu" if rehearse else "cuda") for i, t in enumerate(titles)]
    if rehearse:
        return [case for case in cases if "tiny" in case.name]
    iterations = [PYTHON, "-m", "benchmarks", "cuda", "llama", "--seconds", "2"]
    return [*cases, Case("cuda, llama", iterations)]


def sanitizer_cases(rehearse):
    tests = test_cases("bits", rehearse)
    # With PyTorch's allocator off, each tensor is an allocation with bounds of its own.
    env = {"PYTORCH_NO_CUDA_MEMORY_CACHING": "1"}
    options = ["--error-exitcode", "1", "--print-limit", "20", "--kernel-name", "kns=stepwell"]
    return [
        Case(
            f"{tool} {test.name}",
            [*([] if rehearse else ["compute-sanitizer", "--tool", tool, *options]), *test.command],
            env,
        )
        for tool, words in SANITIZED.items()
        for test in tests
        if any(word in test.name for word in words)
    ]


def run_stage(name, seconds, arguments, logs):
    stage, report = STAGES[name], functools.partial(logs.add, name)
    deadline = time.monotonic() + seconds
    if seconds <= 0:
        return report(Result("all", "not run"))
    own = {
        "build": build_cases,
        "bench": bench_cases,
        "cpp": cpp_cases,
        "sanitizers": sanitizer_cases,
    }
    try:
        cases = own.get(name, functools.partial(test_cases, name))(arguments.rehearse)
    except ChildProcessError as error:
        return report(error.args[0])
    if name == "build":  # Each of its cases needs the one before.
        for case in cases:
            if logs.all_are_good():
                run_cases([case], report, seconds=deadline - time.monotonic(), each=seconds)
        return None
    cases = [case for case in cases if re.search(arguments.only, case.name)]
    if not cases:
        return report(Result("all", "skipped", output=f"no case matches {arguments.only!r}"))
    return run_cases(
        cases,
        report,
        seconds=deadline - time.monotonic(),
        each=stage.each * max(1, seconds / stage.seconds),
        at_once=max(1, len(os.sched_getaffinity(0)) // 2) if stage.is_parallel else 1,
    )


def stage_and_limit(text):
    name, _, seconds = text.partition("=")
    if name not in STAGES:
        raise argparse.ArgumentTypeError(f"must be one of {', '.join(STAGES)}, got {name!r}")
    return name, float(seconds or STAGES[name].seconds)


def set_environment():
    def prepend(name, *folders):
        os.environ[name] = os.pathsep.join(filter(None, [*map(str, folders), os.getenv(name)]))

    prepend("PYTHONPATH", SITE, HERE, KIT, ROOT)
    os.environ["PATH"] += f":{Path(PYTHON).parent}:/usr/local/cuda/bin"
    # Several tests run at once, and each also steps on the CPU.
    os.environ.setdefault("OMP_NUM_THREADS", "2")
    os.environ["HF_HUB_OFFLINE"] = "1"
    # Each case imports PyTorch, which takes three times as long where it cannot keep its bytecode.
    os.environ["PYTHONPYCACHEPREFIX"] = str(ROOT / "build/gpu/bytecode")
    os.environ.pop("PYTHONDONTWRITEBYTECODE", None)


def main():
    parser = argparse.ArgumentParser(prog=".ci/gpu-check", description=__doc__)
    limits = ", ".join(f"{name}={stage.seconds}" for name, stage in STAGES.items())
    add = parser.add_argument
    add("stages", nargs="*", type=stage_and_limit, metavar="STAGE[=SECONDS]", help=limits)
    add("--logs", default=ROOT / "build/gpu/logs", metavar="FOLDER")
    add("--within", type=float, default=570, metavar="SECONDS", help="the limit for all stages")
    add("--only", default="", metavar="REGEX", help="run only the cases with such a name")
    add("--gather", action="store_true", help="only download what the build needs")
    add("--rehearse", action="store_true", help="build for sm_90, and run on stand-ins for a GPU")
    arguments = parser.parse_args()
    if arguments.gather:
        return gather()

    set_environment()
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    deadline, logs = time.monotonic() + arguments.within, Logs(arguments.logs)
    chosen = dict(arguments.stages or map(stage_and_limit, STAGES))
    try:
        for name in filter(chosen.__contains__, STAGES):
            run_stage(name, min(chosen[name], deadline - time.monotonic()), arguments, logs)
            if name == "build" and not logs.all_are_good():
                break
    except KeyboardInterrupt:
        return "The check was interrupted."
    finally:
        print(f"\n{logs.summary()}The logs are in {logs.folder}.", flush=True)
    return 0 if logs.all_are_good() else 1


if __name__ == "__main__":
    sys.exit(main())
