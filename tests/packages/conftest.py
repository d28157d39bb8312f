import pytest

pytest.register_assert_rewrite("packages.installed")
