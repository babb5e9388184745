"""The package layers are checked by `lint-imports`; this checks the modules within them."""

from graphlib import TopologicalSorter

import grimp


def test_no_import_cycle_between_modules():
    graph = grimp.build_graph("shared_ops", cache_dir=None)
    imports = {module: graph.find_modules_directly_imported_by(module) for module in graph.modules}
    # A cycle raises CycleError, which names its modules.
    assert set(TopologicalSorter(imports).static_order()) == graph.modules
