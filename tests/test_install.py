"""What `cmake --install` gives, used from outside the checkout."""

import os
import shlex
import shutil
import subprocess

import pytest
from binding import BUILD, ROOT


def run(*command, **options):
    return subprocess.run(command, check=True, stdout=subprocess.PIPE, text=True, **options).stdout


@pytest.fixture(scope="module")
def prefix(tmp_path_factory):
    folder = tmp_path_factory.mktemp("prefix")
    run("cmake", "--install", BUILD, "--prefix", folder)
    return folder


@pytest.fixture
def source(tmp_path):
    return shutil.copy(ROOT / "examples/quantize.c", tmp_path)


@pytest.mark.parametrize("linking", [[], ["-static"]], ids=["shared", "static"])
def test_pkg_config(prefix, source, tmp_path, linking):
    (package,) = prefix.glob("**/halfstep.pc")
    env = os.environ | {
        "PKG_CONFIG_PATH": str(package.parent),
        "LD_LIBRARY_PATH": str(package.parents[1]),
    }
    flags = run(
        "pkg-config", "--cflags", "--libs", *("-" + flag for flag in linking), "halfstep", env=env
    )
    run("cc", *linking, source, *shlex.split(flags), "-lm", "-o", tmp_path / "program")
    assert "e4m3" in run(tmp_path / "program", env=env)


@pytest.mark.parametrize("library", ["halfstep::halfstep", "halfstep::static"])
def test_cmake_package(prefix, source, tmp_path, library):
    (tmp_path / "CMakeLists.txt").write_text(f"""
        cmake_minimum_required(VERSION 3.18)
        project(user C)
        find_package(halfstep 0.1 REQUIRED)
        add_executable(program quantize.c)
        target_link_libraries(program {library} m)
    """)
    run("cmake", "-S", tmp_path, "-B", tmp_path, f"-DCMAKE_PREFIX_PATH={prefix}")
    run("cmake", "--build", tmp_path)
    assert "e4m3" in run(tmp_path / "program")
    assert ("libhalfstep" in run("ldd", tmp_path / "program")) == (library == "halfstep::halfstep")


def test_the_installed_command_runs(prefix):
    assert "train" in run(prefix / "bin/halfstep", "--help")


def test_only_our_names_are_exported(prefix):
    for library in prefix.glob("**/libhalfstep*.so"):
        if "cuda" not in library.name:
            names = [
                line.split()[-1] for line in run("nm", "-D", "--defined-only", library).splitlines()
            ]
            assert names and all(name.startswith("hst_") for name in names)
