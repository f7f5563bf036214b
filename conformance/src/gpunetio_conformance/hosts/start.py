"""`gpunetio conformance --listen` and `--connect`, from the arguments to the exit status."""

import argparse
import contextlib
import sys
from collections.abc import Sequence

import gpunetio
from gpunetio.backend import configured_timeout
from gpunetio_conformance import reports
from gpunetio_conformance.hosts import messages
from gpunetio_conformance.hosts.agent_process import AgentProcess
from gpunetio_conformance.hosts.results import CONNECTOR, LISTENER, Results
from gpunetio_conformance.hosts.session import Session
from gpunetio_conformance.options import random_seed
from gpunetio_conformance.supervisor import signals_interrupt
from gpunetio_conformance.transport import sockets
from gpunetio_conformance.transport.channel import Channel
from gpunetio_conformance.verdict import Verdict


def run(arguments: argparse.Namespace, extra: Sequence[str]) -> int:
    _check(arguments, extra)
    listening = arguments.listen is not None
    endpoint = sockets.Endpoint.parse(arguments.listen if listening else arguments.connect, listening)
    timeout = configured_timeout()
    seed = random_seed() if arguments.seed is None else arguments.seed
    verdict = Verdict(family=arguments.family, strict=arguments.strict, seed=seed, soak=arguments.soak)
    own_options = [f"--gpunetio-backend={arguments.backend}"] if arguments.backend else []
    choice = [*([f"--gpunetio-test={arguments.test}"] if arguments.test else []), *extra]

    with signals_interrupt(), contextlib.ExitStack() as stack:
        listener = stack.enter_context(sockets.Listener(endpoint)) if listening else None
        agent = stack.enter_context(contextlib.closing(_agent(arguments)))
        facts = verdict.ends[LISTENER if listening else CONNECTOR] = agent.describe()
        hello = messages.Hello(
            facts=facts,
            pyverbs=arguments.pyverbs is not None,
            strict=arguments.strict,
            reports=arguments.report is not None,
            family=arguments.family,
            seed=seed,
            soak=arguments.soak,
        )
        if listener:
            endpoint = listener.endpoint
            print(f"Listening at {endpoint}", file=sys.stderr, flush=True)
        try:
            connection = listener.accept(timeout) if listener else sockets.connect(endpoint, timeout)
            with connection, Channel(connection, messages.PROTOCOL) as channel:
                Session(connection, channel, agent, Results(verdict, str(endpoint)), hello).run(own_options, choice)
        except gpunetio.Error as error:
            if type(error) is gpunetio.UsageError and not verdict.results:  # this host's own, and nothing is lost
                raise
            verdict.problems.append(str(error))
            verdict.cut_short = True
        except KeyboardInterrupt:
            verdict.cut_short = True
            reports.print_verdict(verdict, arguments.report)
            raise
    return reports.print_verdict(verdict, arguments.report)


def _agent(arguments: argparse.Namespace) -> AgentProcess:
    if arguments.pyverbs is None:
        return AgentProcess.of_backend(arguments.backend)
    return AgentProcess.of_pyverbs(arguments.pyverbs, arguments.gid_index)


def _check(arguments: argparse.Namespace, extra: Sequence[str]) -> None:
    listening, pyverbs = arguments.listen is not None, arguments.pyverbs is not None
    chooses = extra or arguments.test or arguments.soak or arguments.seed is not None
    refusals = {
        "--gid-index belongs to --pyverbs. A backend takes it from its config.": (
            arguments.gid_index is not None and not pyverbs
        ),
        "The pyverbs end listens. Give it --listen, and --connect to the end with gpunetio's backend.": (
            pyverbs and not listening
        ),
        "The pyverbs end uses no backend. Leave out --backend.": pyverbs and arguments.backend,
        "--listen and --connect are for the rdma family and the team family. Choose one, with no --source or --peer.": (
            arguments.family not in ("rdma", "team") or arguments.source or arguments.peer
        ),
        "Each host names its own backend. Give --backend there, in place of --peer-backend.": arguments.peer_backend,
        "The connecting end chooses the tests. Give --test, --soak, --seed and pytest's arguments there.": (
            listening and chooses
        ),
        f"Between two hosts, --soak takes at most {messages.LONGEST_SOAK} seconds.": (
            (arguments.soak or 0) > messages.LONGEST_SOAK
        ),
    }
    for sentence, applies in refusals.items():
        if applies:
            raise gpunetio.UsageError(sentence)
