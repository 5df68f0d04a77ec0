"""Follows the Dockerfile with no engine. A stage is a scratch folder, which bubblewrap shows at its paths.

This machine's system and Python stand in for the base image, so the RUN that calls apt is only parsed.
"""

import json
import os
import shlex
import shutil
import subprocess
import sys
from dataclasses import dataclass, field
from pathlib import Path
from string import Template

from tests.deploy.programs import ROOT, TOOLS, run

_SYSTEM = ["/usr", "/bin", "/sbin", "/lib", "/lib64", "/etc/ld.so.cache", "/etc/alternatives"]
_BASE_PATH = f"{sys.base_prefix}/bin:/usr/local/bin:/usr/bin:/bin"


def base_system():
    folders = [*_SYSTEM, sys.base_prefix]
    binds = [part for folder in folders for part in ("--ro-bind-try", folder, folder)]
    return [shutil.which("bwrap"), "--die-with-parent", *binds, "--dev", "/dev", "--bind", "/proc", "/proc"]


@dataclass
class Stage:
    root: Path
    env: dict = field(default_factory=lambda: {"PATH": _BASE_PATH})
    arguments: dict = field(default_factory=dict)
    workdir: str = "/"
    user: str = "0:0"
    entrypoint: list = field(default_factory=list)
    command: list = field(default_factory=list)
    packages: list = field(default_factory=list)

    def at(self, path):
        return self.root / str(Path(self.workdir, path)).lstrip("/")

    def programs(self):
        """Its entrypoint, with the tini that apt would have installed."""
        init, *rest = self.entrypoint
        assert init in self.packages
        return ["--ro-bind", TOOLS / init, f"/{init}"], [f"/{init}", *rest]


def build(folder, dockerfile=ROOT / "deploy/Dockerfile"):
    """Returns the last stage."""
    stages, shared, stage = {}, {}, None
    for line in dockerfile.read_text().replace("\\\n", " ").splitlines():
        if not line or line.startswith("#"):
            continue
        instruction, rest = line.split(maxsplit=1)
        if instruction == "ARG" and not stages:
            shared.update([rest.split("=", 1)])
        elif instruction == "ARG" and rest in shared:
            stage.arguments[rest] = shared[rest]
        elif instruction == "FROM":
            name = rest.partition(" AS ")[2] or "final"
            stage = stages[name] = Stage(folder / name)
        else:
            _follow(stage, instruction, rest, stages)
    return stage


def _follow(stage, instruction, rest, stages):
    match instruction:
        case "ARG" | "ENV":
            pairs = (
                Template(pair).substitute(stage.arguments | stage.env).split("=", 1)
                for pair in shlex.split(rest)
            )
            (stage.env if instruction == "ENV" else stage.arguments).update(dict(pairs))
        case "WORKDIR":
            stage.workdir = rest
            stage.at(rest).mkdir(parents=True, exist_ok=True)
        case "COPY":
            _copy(stage, rest.split(), stages)
        case "RUN" if "apt-get" in rest:
            run("sh", "-n", "-c", rest)
            stage.packages = rest.partition("apt-get install")[2].partition("&&")[0].split()
        case "RUN":
            _run(stage, rest)
        case "USER":
            stage.user = rest
        case "ENTRYPOINT":
            stage.entrypoint = json.loads(rest)
        case "CMD":
            stage.command = json.loads(rest)
        case _:
            assert instruction == "EXPOSE", f"{instruction} is not followed here yet"


def _copy(stage, words, stages):
    *sources, target = words
    if sources[0].startswith("--from="):
        stage.root.mkdir(exist_ok=True)
        stages[sources[0].removeprefix("--from=")].at(sources[1]).rename(stage.at(target))
        return
    for source in sources:
        assert f"!{source}" in (ROOT / ".dockerignore").read_text().split(), (
            f".dockerignore leaves out {source}"
        )
        if (ROOT / source).is_dir():
            shutil.copytree(ROOT / source, stage.at(target), ignore=shutil.ignore_patterns("__pycache__"))
        else:
            shutil.copy(ROOT / source, stage.at(target))


def _run(stage, script):
    # The caller's variables and /etc say how the registries are reached.
    own = {name: value for name, value in os.environ.items() if name != "VIRTUAL_ENV"}
    cache = ROOT / ".tools/deploy/uv-cache"
    folders = {"/cache": cache, **{name: stage.at(name) for name in ("/src", "/app", "/tmp")}}
    command = [*base_system(), "--ro-bind", "/etc", "/etc"]
    command += ["--ro-bind-try", *[Path("/etc/resolv.conf").resolve()] * 2]
    for inside, outside in folders.items():
        outside.mkdir(parents=True, exist_ok=True)
        command += ["--bind", outside, inside]
    env = own | {"HOME": "/tmp", "TMPDIR": "/tmp", "UV_CACHE_DIR": "/cache"} | stage.arguments | stage.env
    subprocess.run([*command, "--chdir", stage.workdir, "sh", "-c", script], env=env, check=True)
