"""Count the fields that a batch run read exactly right."""

import argparse
import csv
import json
from collections import Counter
from pathlib import Path


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("truth", type=Path, help="test.jsonl, as prepare.py wrote it")
    parser.add_argument("table", type=Path, help="the CSV file of the batch run")
    options = parser.parse_args()

    truth = [json.loads(line) for line in options.truth.read_text().splitlines()]
    with options.table.open(encoding="utf-8-sig", newline="") as file:
        read = {Path(row["image"]).name: row for row in csv.DictReader(file)}

    right: Counter[str] = Counter()
    for invoice in truth:
        row = read[Path(invoice["image"]).name]
        for field, value in invoice["answer"].items():
            right[field] += row[field] == value
    for field, count in right.items():
        print(f"{field}: {count} of {len(truth)}")
    print(f"All fields: {right.total() / (len(right) * len(truth)):.1%}")


if __name__ == "__main__":
    main()
