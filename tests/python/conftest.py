import os
from pathlib import Path

import pytest

ROOT = Path(__file__).resolve().parents[2]
os.environ.setdefault("GRADWIRE_LIBRARY", str(ROOT / "target/debug/libgradwire_ffi.so"))
pytest.register_assert_rewrite("groups", "wrapper_cases", "backend_cases", "profile_cases")
