import pytest

from tests.ecosystem.pages import BARE_BIN_DIRECTORY, read_code_blocks, run_script
from tests.helpers import ROOT, get_mask_path, load_array


@pytest.mark.parametrize("method_index", [0, 1], ids=["wheel", "git"])
def test_an_installed_copy_runs_with_its_weights(work_directory, t1_path, method_index):
    # Build from a copy, to keep the checkout clean, in a new environment that has
    # the packages of .venv-bare.
    run_script(
        f"""
        git init -q copy
        (cd '{ROOT}'; git ls-files -zco --exclude-standard | tar --null -cT -) | tar -xC copy
        (cd copy; git add .; git -c user.name=test -c user.email= commit -qm copy)
        python -m venv env
        packages='import site; print(site.getsitepackages()[0])'
        python -c "$packages" > "$(env/bin/python -c "$packages")/bare.pth"
        """,
        work_directory,
        BARE_BIN_DIRECTORY,
    )
    *install_scripts, usage_script = read_code_blocks(
        "installing.md", CHECKOUT=work_directory / "copy"
    )
    run_script(
        f"{install_scripts[method_index]}rm -rf copy\n{usage_script}",
        work_directory,
        work_directory / "env" / "bin",
    )
    assert all(
        load_array(get_mask_path(work_directory / "out", name)).any() for name in ("ct", "t1")
    )
    assert (work_directory / "demo" / "phantom" / "preview.png").exists()
    assert list(work_directory.glob("env/lib/*/site-packages/shared_ops/registration/ICBM152.md"))
