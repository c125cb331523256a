import os

import pytest

from pallas_kernels.user_cache import cache_folder, is_trusted


@pytest.fixture(autouse=True)
def open_umask(monkeypatch, tmp_path):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    before = os.umask(0)
    yield
    os.umask(before)


def modes(folder):
    return [path.stat().st_mode & 0o777 for path in (folder.parent, folder)]


def test_folders_are_private_whatever_the_umask():
    assert modes(cache_folder("a")) == [0o700, 0o700]


def test_an_open_cache_is_closed_and_loses_what_others_could_have_changed(tmp_path):
    (folder := tmp_path / "jspec" / "a").mkdir(parents=True)
    (folder / "open").touch(0o664)
    (folder / "closed").touch(0o644)
    assert (modes(cache_folder("a")), os.listdir(folder)) == ([0o700, 0o700], ["closed"])


def test_another_users_cache_is_not_used(monkeypatch):
    folder = cache_folder("a")
    if os.geteuid() == 0:
        os.chown(folder, 12345, -1)
    else:
        monkeypatch.setattr(os, "geteuid", lambda: 12345)
    assert not is_trusted(folder)
    with pytest.raises(PermissionError, match="Another user"):
        cache_folder("a")
