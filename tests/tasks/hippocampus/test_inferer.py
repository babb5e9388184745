import torch

from shared_ops.tasks.hippocampus.inferer import CropInferer


def predict_left_side(image):
    """Segment bright voxels, with high confidence only in the first half of the first axis."""
    is_left = image[:, :, : image.shape[2] // 2].sum() > image.sum() / 2
    logit = (image - 0.5) * (20 if is_left else 2)
    return torch.cat([torch.zeros_like(logit), logit], 1)


def test_a_right_side_is_mirrored_and_a_large_crop_is_cropped_again():
    crop = torch.zeros(40, 60, 24)
    crop[24:34, 10:30, 8:16] = 1
    crop[2, 55, 2] = 1
    inferer = CropInferer(lambda x: x, min_confidence=0.9)
    assert inferer.predict_crop(crop, predict_left_side).flips == [0]
    assert inferer.predict_crop(crop.flip(0), predict_left_side).flips == []
    assert torch.equal(inferer(crop[None, None], predict_left_side)[0, 1] > 0.99, crop > 0)

    inferer = CropInferer(lambda x: x, margin=3)
    assert inferer.predict_crop(crop, predict_left_side).to_network_frame(crop).shape == (
        16,
        26,
        14,
    )
    mask = inferer(crop[None, None], predict_left_side)[0, 1] > 0.5
    assert mask.sum() == 1600
    assert mask[24:34, 10:30, 8:16].all()


def test_the_test_time_shift_averages_both_stride_offsets():
    def predict_stripes(image):
        logit = (image - 0.5) * 20
        logit[:, :, ::2] /= 10
        return torch.cat([torch.zeros_like(logit), logit], 1)

    crop = torch.zeros(20, 20, 20)
    crop[6:14, 7:13, 8:12] = 1
    once, twice = (
        CropInferer(lambda x: x, second_look=is_enabled)(crop[None, None], predict_stripes)[0, 1][
            crop > 0
        ]
        for is_enabled in (False, True)
    )
    assert once.std() > 0.1
    assert twice.std() < 1e-6
