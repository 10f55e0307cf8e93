"""What the contract found, as data, as a table and as JUnit XML."""

import dataclasses
from collections import Counter
from dataclasses import dataclass
from typing import Any, Literal
from xml.etree import ElementTree

Outcome = Literal["passed", "failed", "unsupported"]


@dataclass(frozen=True)
class CheckResult:
    """The outcome of one check, with a line of evidence."""

    name: str
    status: Outcome
    evidence: str


@dataclass(frozen=True)
class ContractReport:
    """The results of `run_contract`. `str()` is a table, and `report[name]` one check."""

    endpoint: str
    dialect: str | None
    model: str | None
    version: str | None
    checks: tuple[CheckResult, ...]
    requests: int
    prompt_tokens: int
    completion_tokens: int
    uncounted: int
    """How many answers came without usage, and so are not in the counts of tokens."""

    @property
    def ok(self) -> bool:
        """Whether no check failed."""
        return all(check.status != "failed" for check in self.checks)

    def __bool__(self) -> bool:
        return self.ok  # or `assert run_contract(client)` could never fail

    def __getitem__(self, name: str) -> CheckResult:
        return {check.name: check for check in self.checks}[name]

    __iter__ = None  # iterate over `checks`

    def to_dict(self) -> dict[str, Any]:
        """Plain JSON data."""
        fields = dataclasses.asdict(self)
        return {"ok": self.ok, **fields, "checks": list(fields["checks"])}

    def to_junit(self) -> str:
        """JUnit XML, in which an unsupported check is a skipped one."""
        counts = Counter(check.status for check in self.checks)
        totals = {"tests": len(self.checks), "failures": counts["failed"], "skipped": counts["unsupported"]}
        header = {"name": "hfclient check", "errors": "0", **{key: str(n) for key, n in totals.items()}}
        root = ElementTree.Element("testsuites", header)
        suite = ElementTree.SubElement(root, "testsuite", header)
        properties = ElementTree.SubElement(suite, "properties")
        for name, value in self.to_dict().items():
            if name != "checks" and value is not None:
                ElementTree.SubElement(properties, "property", name=name, value=_printable(str(value)))
        for check in self.checks:
            case = ElementTree.SubElement(suite, "testcase", classname="hfclient.contract", name=check.name)
            evidence = _printable(check.evidence)
            if check.status != "passed":
                tag = "failure" if check.status == "failed" else "skipped"
                ElementTree.SubElement(case, tag, message=evidence)
            ElementTree.SubElement(case, "system-out").text = evidence
        ElementTree.indent(root)
        return ElementTree.tostring(root, encoding="unicode").encode("ascii", "xmlcharrefreplace").decode()

    def __str__(self) -> str:
        model = None if (self.model or "") in self.endpoint else self.model
        about = ", ".join(filter(None, [self.dialect, self.version, model]))
        width = max((len(check.name) for check in self.checks), default=0)
        rows = [f"{check.name:{width}}  {check.status:11}  {check.evidence}" for check in self.checks]
        counts = Counter(check.status for check in self.checks)
        summary = (
            f"{counts['passed']} passed, {counts['failed']} failed, {counts['unsupported']} unsupported. "
            f"{self.requests} requests spent {self.prompt_tokens + self.completion_tokens:,} tokens "
            f"({self.prompt_tokens:,} prompt, {self.completion_tokens:,} completion)"
        )
        if self.uncounted:
            summary += f", besides {self.uncounted} answers that gave no count"
        title = f"{self.endpoint} ({about})" if about else self.endpoint
        return "\n".join(map(_printable, [title, "", *rows, "", f"{summary}."]))


def _printable(text: str) -> str:
    """Escape control characters from a server, which could drive a terminal or break the XML."""
    return "".join(one if one.isprintable() else ascii(one)[1:-1] for one in text)
