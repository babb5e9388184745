from zipfile import ZipFile

import pytest

from shared_ops.io.pseudonyms import (
    PathRedactor,
    is_stored_form,
    matches_patient,
    normalize_tokens,
    resolve_path,
)

TOKENS = normalize_tokens(["müller", "doe", "jane", "q", "0004711", "ab-12", "1", "anonymous"])


@pytest.mark.parametrize(
    "component",
    [
        "DOE_JANE_4711",
        "Doe^Jane",
        "DoeJane",
        "jdoe",
        "MUELLER",
        "MullerCT",
        "P4711.zip",
        "x_AB12",
        "1",
    ],
)
def test_spellings_of_a_name_or_id_match(component):
    assert matches_patient(component, TOKENS)


@pytest.mark.parametrize("component", ["SE1", "ST_1", "147110", "series_q", "anonymous", "doesnot"])
def test_other_components_do_not_match(component):
    assert not matches_patient(component, TOKENS)


def test_a_path_into_a_zip_is_resolved_from_its_stored_form(tmp_path):
    with ZipFile(tmp_path / "Doe.zip", "w") as archive:
        archive.writestr("ROE/SE2/IM1", "")
        archive.writestr("JANE/SE2/IM1", "")
    path = tmp_path / "Doe.zip" / "JANE" / "SE2"
    redactor = PathRedactor()
    redactor.register_path(path, normalize_tokens(["doe", "jane"]))
    stored = redactor.redact_path(path)
    assert {"Doe.zip", "JANE"}.isdisjoint(stored.parts)
    assert resolve_path(stored) == path
    assert is_stored_form(stored, path)
    assert not is_stored_form(stored, tmp_path / "Doe.zip" / "ROE" / "SE2")
    assert PathRedactor([str(stored)]).redact_path(path) == stored
