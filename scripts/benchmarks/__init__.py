"""The benchmark suites. A suite is a module `NAME_suite` with a function `run(bench)`."""
