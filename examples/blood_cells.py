"""Prepare real micrographs for the `fastmm` command: find the white blood cells, as boxes.

    python examples/blood_cells.py
    fastmm train --model Qwen/Qwen3-VL-2B-Instruct --data outputs/bccd/train.jsonl \\
        --eval_data outputs/bccd/test.jsonl --reward box_iou --max_completion_length 96 \\
        --output_dir outputs/bccd/run

Qwen3-VL writes boxes in thousandths of the image. The data are the BCCD Dataset (Shenggan, 2017; MIT licence), with
the pictures and the boxes of cosmicad and akshaylamba: https://github.com/Shenggan/BCCD_Dataset
"""

import json
import shutil
import sys
from pathlib import Path
from urllib.request import urlretrieve
from xml.etree import ElementTree

COMMIT = "d272fb14cdff6e473fafeeeba32aba5f560e9e43"
ARCHIVE = f"https://github.com/Shenggan/BCCD_Dataset/archive/{COMMIT}.zip"
OUTPUT = Path("outputs/bccd")
DATA = Path(f"BCCD_Dataset-{COMMIT}", "BCCD")  # within the archive
QUESTION = "Locate each white blood cell. Reply with a JSON list of their boxes, each as [x1, y1, x2, y2]."


def make_row(name: str) -> dict[str, object]:
    boxes = []
    for cell in ElementTree.parse(OUTPUT / DATA / "Annotations" / f"{name}.xml").iter("object"):
        if cell.findtext("name") == "WBC":
            boxes.append([int(cell.findtext(f"bndbox/{edge}", "")) for edge in ("xmin", "ymin", "xmax", "ymax")])
    picture = DATA / "JPEGImages" / f"{name}.jpg"  # a path in a data file is relative to that file
    return {"prompt": [{"role": "user", "content": QUESTION}], "images": [picture.as_posix()], "answer": boxes}


archive, _ = urlretrieve(sys.argv[1] if sys.argv[1:] else ARCHIVE)
shutil.unpack_archive(archive, OUTPUT, "zip")
for split, listed in (("train", "trainval"), ("test", "test")):
    names = (OUTPUT / DATA / "ImageSets" / "Main" / f"{listed}.txt").read_text().split()
    (OUTPUT / f"{split}.jsonl").write_text("".join(f"{json.dumps(make_row(name))}\n" for name in names))
    print(f"{OUTPUT / split}.jsonl has {len(names)} rows")
