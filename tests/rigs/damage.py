"""What a power cut or a bad disk does to files."""

import os

_PAGE = 4096


def segments(broker, topic, partition="*"):
    """The last segment that holds anything, of each of the topic's partitions."""
    for folder in (broker.data_dir / "topics").glob(f"{topic}-{partition}"):
        if written := [each for each in sorted(folder.glob("*.log")) if each.stat().st_size]:
            yield written[-1]


def cut(segment, lost_bytes):
    os.truncate(segment, max(0, segment.stat().st_size - lost_bytes))


def zero_page(file, number):
    with file.open("r+b") as opened:
        opened.seek(number * _PAGE)
        opened.write(bytes(_PAGE))


def pages(file):
    return file.stat().st_size // _PAGE
