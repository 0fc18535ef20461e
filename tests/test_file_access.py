"""Saving replaces a file's contents, and not what it is or who may read it."""

import os
import stat

import pytest

import storages
from storages import Ring
from tests.helpers import count_up, make


@pytest.fixture(autouse=True)
def usual_umask():
    before = os.umask(0o022)
    yield
    os.umask(before)


def mode_of(file):
    return stat.S_IMODE(os.stat(file).st_mode)


@pytest.mark.parametrize("name", ["file", "link"])
@pytest.mark.parametrize("mode", [0o600, 0o640, 0o664], ids=oct)
def test_a_replaced_file_keeps_its_mode(mode, name, tmp_path):
    Ring(3).save(tmp_path / "file")
    (tmp_path / "file").chmod(mode)
    (tmp_path / "link").symlink_to("file")
    count_up(make(), 3).save(tmp_path / name)
    assert mode_of(tmp_path / "file") == mode and (tmp_path / "link").is_symlink()
    assert len(storages.load(tmp_path / "file")) == 3


def test_the_new_contents_are_as_private_before_they_replace_the_old(tmp_path, monkeypatch):
    modes = []
    (tmp_path / "a").touch(0o600)
    monkeypatch.setattr(os, "fsync", lambda _: modes.extend(map(mode_of, tmp_path.iterdir())))
    count_up(make(), 3).save(tmp_path / "a")
    assert set(modes) == {0o600}


def test_a_new_file_follows_the_umask(tmp_path):
    make().save(tmp_path / "a")
    assert mode_of(tmp_path / "a") == 0o644


@pytest.mark.parametrize("name", ["pipe", "link"])
def test_what_is_no_regular_file_is_not_replaced(name, tmp_path):
    os.mkfifo(tmp_path / "pipe")
    (tmp_path / "link").symlink_to("pipe")
    with pytest.raises((OSError, ValueError), match=r"pipe|link"):
        count_up(make(), 3).save(tmp_path / name)
    assert (tmp_path / "pipe").is_fifo() and len(list(tmp_path.iterdir())) == 2
