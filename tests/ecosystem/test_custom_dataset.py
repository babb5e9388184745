import numpy as np

from tests.ecosystem.pages import read_code_blocks, run_script
from tests.helpers import BUNDLES, get_mask_path, load_array


def test_a_trained_bundle_is_accepted_everywhere(work_directory, nnunet_task, studies):
    (work_directory / "bundles").symlink_to(BUNDLES)
    replacements = {"--steps 4000": "--steps 2", "--steps 1000": "--steps 20"}
    run_script(
        "".join(read_code_blocks("own-data.md", DATA=nnunet_task, **replacements)), work_directory
    )
    run_script(
        f"""
        shiftseg adapt abdomen {studies} -o site --bundle tuned --steps 2
        shiftseg pack -o zips --bundle site/bundle --name tuned
        shiftseg segment ct.nii.gz -o packed --bundle zips/tuned_v*.zip
        """,
        work_directory,
    )
    assert (
        {0, 40}
        <= set(np.unique(load_array(get_mask_path(work_directory / "packed", "ct"))))
        <= {0, 7, 40}
    )
