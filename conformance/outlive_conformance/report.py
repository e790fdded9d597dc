"""Results as a matrix of scenario, framework and backend, and as files for other tools."""

import json
import re
from collections import Counter
from collections.abc import Iterable
from xml.etree import ElementTree

from rich import box
from rich.table import Table

from outlive_conformance.scenario import CONTROLS, Cell, everything, find
from outlive_conformance.suite import Result

_STYLES = {"pass": "green", "FAIL": "bold red", "fail": "yellow", "skip": "yellow", "-": "dim"}


class Report:
    def __init__(
        self, results: Iterable[Result], frameworks: list[str], backends: list[str], *where: str
    ) -> None:
        """`where` are the options that a replay needs, to reach the same databases."""
        self.where = where
        names = list(everything())
        self.results = sorted(
            results, key=lambda r: (names.index(r.cell.scenario), str(r.cell), str(r.case))
        )
        self._frameworks, self._backends = frameworks, backends
        self._scenarios = list(dict.fromkeys(r.cell.scenario for r in self.results))

    @property
    def failures(self) -> list[Result]:
        """A control's results are measurements, and are not among these."""
        return [r for r in self.results if r.status == "failed" and r.cell.backend not in CONTROLS]

    @property
    def toothless(self) -> list[Cell]:
        """Where the in-memory control passed a whole scenario, which therefore shows nothing."""
        in_memory = [r for r in self.results if r.cell.backend == "memory"]
        passed = {(r.cell, r.case) for r in in_memory if r.status == "passed"}
        cells = dict.fromkeys(r.cell for r in in_memory)
        return [cell for cell in cells if all((cell, case) in passed for case in cell.cases())]

    @property
    def passed(self) -> bool:
        applies = any(r.status != "not applicable" for r in self.results)
        return applies and not self.failures and not self.toothless

    def summary(self) -> str:
        ran = [r for r in self.results if r.status in ("passed", "failed")]
        judged = [r for r in ran if r.cell.backend not in CONTROLS]
        controls = [r for r in ran if r.cell.backend in CONTROLS]
        lines = []
        for name, group in (("Cases", judged), ("Controls, as measured", controls)):
            if group:
                failed, kills = (
                    sum(r.status == "failed" for r in group),
                    sum(r.kills for r in group),
                )
                lines.append(
                    f"{name}: {len(group) - failed} passed, {failed} failed, {kills} kills."
                )
        skipped = Counter(r.problems[0] for r in self.results if r.status == "skipped")
        lines += [f"SKIPPED: {count}. {reason}" for reason, count in skipped.items()]
        for backend in self._backends:
            there = [r for r in self.results if r.cell.backend == backend]
            if all(r.status == "not applicable" for r in there):
                reasons = dict.fromkeys(r.problems[0] for r in there)
                lines.append(" ".join([f"No case applies to {backend}.", *reasons]))
        return "\n".join(lines)

    def _verdict(self, scenario: str, framework: str, backend: str) -> str:
        where = scenario, framework, backend
        found = [
            r.status
            for r in self.results
            if (r.cell.scenario, r.cell.framework, r.cell.backend) == where
            and r.status != "not applicable"
        ]
        if failed := found.count("failed"):
            return f"{'fail' if backend in CONTROLS else 'FAIL'} {failed}/{len(found)}"
        if skipped := found.count("skipped"):
            return f"skip {skipped}/{len(found)}"
        return f"pass {len(found)}" if found else "-"

    def _rows(self, framework: str) -> list[list[str]]:
        return [
            [name, " ".join(find(name).promises)]
            + [self._verdict(name, framework, backend) for backend in self._backends]
            for name in self._scenarios
        ]

    def tables(self) -> list[Table]:
        tables = []
        for framework in self._frameworks:
            table = Table(framework, "promises", *self._backends, box=box.SIMPLE_HEAD)
            for name, promises, *verdicts in self._rows(framework):
                table.add_row(name, promises, *(f"[{_STYLES[v.split()[0]]}]{v}" for v in verdicts))
            tables.append(table)
        return tables

    def markdown(self) -> str:
        blocks = []
        for framework in self._frameworks:
            head = [framework, "Promises", *self._backends]
            rows = [head, ["---"] * len(head), *self._rows(framework)]
            blocks.append("\n".join(f"| {' | '.join(row)} |" for row in rows))
        blocks.append(self.summary().replace("\n", " "))
        blocks += [f"```\n{failure.explain(*self.where)}\n```" for failure in self.failures]
        return "\n\n".join(blocks) + "\n"

    def json(self) -> str:
        cases = [
            {
                **vars(r.cell),
                "promises": find(r.cell.scenario).promises,
                "case": str(r.case),
                "control": r.cell.backend in CONTROLS,
                "status": r.status,
                "problems": r.problems,
                "kills": r.kills,
                "refunds": r.refunds,
                "model_calls": r.model_calls,
                "seconds": round(r.seconds, 3),
                "replay": r.replay(*self.where),
            }
            for r in self.results
        ]
        return json.dumps({"passed": self.passed, "cases": cases}, indent=1) + "\n"

    def junit(self) -> str:
        """A control that fails is shown as skipped, with what was measured."""
        root = ElementTree.Element("testsuites")
        suite = ElementTree.SubElement(root, "testsuite", name="outlive conformance")
        failures = {id(r) for r in self.failures}
        for r in self.results:
            group = f"{r.cell.framework}.{r.cell.backend}"
            case = ElementTree.SubElement(
                suite, "testcase", classname=group, name=str(r.case), time=f"{r.seconds:.3f}"
            )
            message = _printable(" ".join(r.problems))
            if id(r) in failures:
                failure = ElementTree.SubElement(case, "failure", message=message)
                failure.text = _printable(f"{r.explain(*self.where)}\n{r.output}")
            elif r.status != "passed":
                ElementTree.SubElement(case, "skipped", message=message)
        for attribute, tag in (("tests", "."), ("failures", "failure"), ("skipped", "skipped")):
            suite.set(attribute, str(len(suite.findall(f"testcase/{tag}"))))
        return ElementTree.tostring(root, encoding="unicode", xml_declaration=True) + "\n"


def _printable(text: str) -> str:
    """XML has no way to hold these."""
    return re.sub("[\x00-\x08\x0b\x0c\x0e-\x1f]", "?", text)
