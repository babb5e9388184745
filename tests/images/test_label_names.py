import pytest

from shared_ops.bundling.bundle import read_config
from shared_ops.bundling.shipped import ABDOMEN
from shared_ops.images.label_names import match_label_names

SHIPPED_LABELS = read_config(ABDOMEN, "inference")["labels"]


@pytest.mark.parametrize(
    "names",
    [
        "spleen,kidney_right,kidney_left,gallbladder,esophagus,liver,stomach,aorta,"
        "inferior_vena_cava,portal_vein_and_splenic_vein,pancreas,adrenal_gland_right,"
        "adrenal_gland_left",
        "spleen,right kidney,left kidney,gall bladder,esophagus,liver,stomach,arota,postcava,"
        "portal and splenic veins,pancreas,right adrenal gland,left adrenal gland",
        "spleen,rkid,lkid,gall,eso,liver,sto,aorta,IVC,veins,pancreas,rad,lad",
        "Spleen,Kidney_R,KidneyLeft,GallBladder,Oesophagus,LIVER,Stomach,Aorta,VenaCavaInferior,"
        "Portal-Splenic-Vein,Pancreas,Adrenal (R),lt suprarenal gland",
    ],
)
def test_spellings_of_common_data_sets_match(names):
    assert match_label_names(names.split(","), SHIPPED_LABELS) == SHIPPED_LABELS


@pytest.mark.parametrize(
    "name", ["kidney", "kidney_cyst_left", "liver_tumour", "bladder", "superior_vena_cava", "lad"]
)
def test_other_structures_do_not_match(name):
    assert match_label_names([name], SHIPPED_LABELS) == [None]
