import re
from html import unescape

from PIL import Image

from shared_ops.visualization.page import (
    PAGE_FILE,
    PAGE_PREFIX,
    Section,
    Table,
    write_report_page,
)

MARKUP = '"><script>{{ 1 + 1 }} & b'


def test_report_page_escapes_every_text_field(tmp_path):
    table = Table([MARKUP, "Dice"], [[MARKUP, 0.12345]])
    section = Section(MARKUP, MARKUP, table, Image.new("RGB", (4, 4)))
    write_report_page(tmp_path, MARKUP, [MARKUP], [section, Section()])
    page = (tmp_path / PAGE_FILE).read_text(encoding="utf-8")
    assert page.startswith(PAGE_PREFIX)
    assert "<script" not in page
    # In title, h1, summary, h2, text, th, td and alt.
    assert unescape(page).count(MARKUP) == 8
    assert "<td>0.123</td>" in page
    assert len(re.findall('src="data:image/jpeg;base64,[^"]+"', page)) == 1
