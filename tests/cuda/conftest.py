from tests.local.conftest import frozen_heap, thawed_heap

__all__ = ["frozen_heap", "thawed_heap"]
