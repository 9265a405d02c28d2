from collections import Counter


def pytest_terminal_summary(terminalreporter):
    passed = [dict(x.user_properties) for x in terminalreporter.getreports("passed")]
    if found := [x["operators"] for x in passed if "operators" in x]:
        counts = Counter(operator for operators in found for operator in operators)
        terminalreporter.write_line(f"Of {len(found)} architectures: {dict(counts.most_common())}")
