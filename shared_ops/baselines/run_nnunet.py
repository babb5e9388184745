"""Time nnU-Net v2's training steps: a script for an environment that has nnU-Net.

Arguments: DEVICE STEP_COUNT. The environment variables `nnUNet_*` set the directories. It saves the
weights for `nnUNetv2_predict`, and prints the fastest step's seconds and voxel count.
"""

import math
import os
import sys
import time

if __name__ == "__main__":
    import torch
    from nnunetv2.experiment_planning import plan_and_preprocess_api as planning
    from nnunetv2.run.run_training import get_trainer_from_args

    planning.extract_fingerprints([1], num_processes=1, verbose=False)
    planning.plan_experiments([1])
    planning.preprocess([1], configurations=["3d_fullres"], num_processes=[1])
    # Planning needs an augmentation worker; training augments in this process.
    os.environ["nnUNet_n_proc_DA"] = "0"  # noqa: SIM112
    trainer = get_trainer_from_args("1", "3d_fullres", "all", device=torch.device(sys.argv[1]))
    trainer.on_train_start()
    durations = []
    for _ in range(int(sys.argv[2])):
        # Augmentation is not timed, since worker processes can run it concurrently.
        batch = next(trainer.dataloader_train)
        start_time = time.perf_counter()
        trainer.train_step(batch)
        durations.append(time.perf_counter() - start_time)
    trainer.on_train_end()
    print(min(durations), math.prod(batch["data"].shape))
