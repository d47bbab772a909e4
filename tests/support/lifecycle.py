"""A job that is started on one node or on two, so that one test covers both.

job.launch("--max-restarts", 1)        # two ranks: one launcher with both, or two with one each
job.workers(2)                         # waits until they run, and returns their variables
job.execute(1, "sys.exit(3)")          # in rank 1, attempt 0
job.workers(2, attempt=1)
job.finish()                           # every rank exits with 0
assert job.exit_code() == 0            # of every launcher; also checks that nothing is left
assert job.report()["outcome"]["restarts"] == 1
"""

import json

from support import nodes
from support.job import assert_nothing_left


class LifecycleJob(nodes.Job):
    def __init__(self, box, node_count):
        super().__init__(box)
        self.node_count = node_count
        self.ranks_per_node = None

    def launch(self, *flags, ranks=2, command=("worker.py",), subcommand=(), on_last_node=None, **options):
        """Starts every launcher, with one stand-in GPU for each rank.

        `env` adds variables, `driver` has settings of the stand-in driver, and `on_last_node` has
        more of these settings for the last node only. `command` replaces the scripted worker.
        """
        self.ranks_per_node, remainder = divmod(ranks, self.node_count)
        assert not remainder, "the nodes must have equal numbers of ranks"
        last_node = f"node{self.node_count - 1}"
        driver = {**options.pop("driver", {}), "on": {last_node: on_last_node or {}}}
        *before_last, last = command
        for node in range(self.node_count):
            rendezvous = self.static(node, self.node_count) if self.node_count > 1 else []
            is_own_report = not subcommand and "--report" not in flags
            report = ["--report", self.report_file(node)] if is_own_report else []
            arguments = [*subcommand, *rendezvous, *report, *flags, *before_last]
            self.start(*arguments, script=last, gpus=self.ranks_per_node, driver=driver, **options)

    def run_everywhere(self, code):
        """Every rank runs this code in every attempt, unless `execute` gave it other code first."""
        self.box.write("new-code", code).rename(self.box.path / "do.all")

    def node_of(self, rank):
        return self.nodes[rank // self.ranks_per_node]

    def send_signal(self, number, rank=None):
        """To the launcher of this rank, or to every launcher as a scheduler would."""
        for node in self.nodes if rank is None else [self.node_of(rank)]:
            node.process.send_signal(number)

    def exit_code(self):
        """Waits for the launchers. They must exit with the same code, and leave no process or file."""
        codes = set(self.exits())
        assert len(codes) == 1, f"the launchers exited with different codes: {self.exits()}"
        assert_nothing_left(self.box)
        return codes.pop()

    def attempts(self):
        """In how many attempts a scripted worker was started."""
        return len({file.suffix for file in self.box.path.glob("up.*")})

    @property
    def output(self):
        """The stdout and stderr of every launcher, one launcher after the other."""
        return "".join(node.output for node in self.nodes)

    def report_file(self, node):
        return self.box.path / f"report{node}.json"

    def reports(self):
        return [json.loads(self.report_file(node).read_text()) for node in range(self.node_count)]

    def report(self):
        """The first launcher's `--report`, after checking that the others have the same result."""
        first, *others = self.reports()
        assert [summary(report) for report in others] == [summary(first)] * len(others)
        return first

    def rank_results(self):
        """The entry of each rank in `outcome.ranks`, from the report of the rank's own launcher."""
        return [
            result
            for node, report in enumerate(self.reports())
            for result in report["outcome"]["ranks"]
            if result["rank"] // self.ranks_per_node == node
        ]


def summary(report):
    outcome, failure = report["outcome"] or {}, report["failure"] or {}
    ending = outcome.get("ending"), outcome.get("restarts")
    return report["exit_code"], ending, failure.get("rank"), error_codes(report)


def error_codes(report):
    return sorted({finding["code"] for finding in report["findings"] if finding["severity"] == "error"})
