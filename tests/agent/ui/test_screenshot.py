import struct

from tools import screenshot


def test_the_readmes_picture_can_be_made_again(tmp_path):
    screenshot.main(picture := tmp_path / "ui.png")
    signature, width, height = struct.unpack(">8s8xII", picture.read_bytes()[:24])
    assert (signature, width) == (b"\x89PNG\r\n\x1a\n", 2400) and height > 1200
