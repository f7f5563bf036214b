"""One host's part in a run between two. This process holds the connection, and runs no code of a backend's.

    pytest worker -- relay == TCP == session -- agent
      (near ends)                               (far ends)

The connector runs the tests that its arguments choose. Then the listener runs its own copies of the same, by name.
"""

import contextlib
import tempfile
import time
from collections.abc import Sequence
from multiprocessing.connection import Connection as Pipe
from pathlib import Path

import gpunetio
from gpunetio_conformance import doctor
from gpunetio_conformance.hosts import messages
from gpunetio_conformance.hosts import operations as ops
from gpunetio_conformance.hosts.agent_process import AgentProcess
from gpunetio_conformance.hosts.messages import Abandon, Findings, Hello, News, Over, Tested
from gpunetio_conformance.hosts.relay import Relay
from gpunetio_conformance.hosts.results import CONNECTOR, LISTENER, Results
from gpunetio_conformance.planning import Turn
from gpunetio_conformance.ranks.host import make_room_for_streams
from gpunetio_conformance.supervisor import Supervisor
from gpunetio_conformance.text import show
from gpunetio_conformance.transport.channel import Channel, Message, printable
from gpunetio_conformance.transport.sockets import Connection
from gpunetio_conformance.verdict import Result, Verdict


class Session:
    def __init__(
        self, connection: Connection, channel: Channel, agent: AgentProcess, results: Results, ours: Hello
    ) -> None:
        self._connection, self._channel, self._agent, self._ours = connection, channel, agent, ours
        self._results, self._verdict = results, results.verdict
        self._me, self._peer = (LISTENER, CONNECTOR) if connection.listening else (CONNECTOR, LISTENER)

    def run(self, own_options: Sequence[str], choice: Sequence[str]) -> None:
        """Both are pytest arguments from this host's own command line. Only the connector has a `choice` of tests."""
        self._theirs = self._greet()
        if self._verdict.family == "team":
            make_room_for_streams()
            self._agent.close()  # the next one starts with that
        listener = self._ours if self._me == LISTENER else self._theirs
        if self._me == CONNECTOR:
            self._test(CONNECTOR, [*own_options, *choice], None)
            names = self._results.finished(CONNECTOR)
            if names and listener.pyverbs:
                self._test(LISTENER, [*own_options, *choice], names)
            elif names:
                self._channel.send(messages.YourTurn(names=names))
                self._serve(LISTENER)
            spoke_last = listener.pyverbs or not names
        else:
            self._serve(CONNECTOR)
            names = self._results.finished(CONNECTOR)
            if names and listener.pyverbs:
                self._serve(LISTENER)
            elif names:
                names = self._expect(messages.YourTurn).names
                self._agent.close()
                self._test(LISTENER, own_options, names)
            spoke_last = bool(self._results.finished(CONNECTOR)) and not listener.pyverbs
        self._results.close(names)
        self._part(spoke_last)

    def _greet(self) -> Hello:
        ours, peer, suite = self._ours, self._connection.peer, messages.suite_version()
        self._channel.send(messages.Version(suite=suite))
        if (other := self._expect(messages.Version).suite) != suite:
            raise gpunetio.WireError(
                f"The peer at {peer} has version {printable(other)} of the suite, and this host has {suite}. "
                "Install the same release at both ends."
            )
        self._channel.send(ours)
        theirs = self._expect(Hello)
        if theirs.pyverbs and self._me == LISTENER:
            raise self._channel.nonsense("word that it connects as pyverbs")
        if (theirs.family == "team" and ours.pyverbs) or (ours.family == "team" and theirs.pyverbs):
            raise gpunetio.WireError("A team needs gpunetio at both ends. Start the listener without --pyverbs.")
        self._results.meet({self._me: ours, self._peer: theirs})
        if theirs.facts.protocol != ours.facts.protocol:
            raise gpunetio.WireError(
                f"The peer at {peer} speaks the wire protocol '{printable(theirs.facts.protocol)}', and this host "
                f"speaks '{ours.facts.protocol}'. Choose drivers that share one; `gpunetio info` lists them."
            )
        if ours.reports or theirs.reports:
            ours.facts.findings = [] if ours.pyverbs else doctor.findings(ours.facts.backend)
            self._channel.send(Findings(findings=ours.facts.findings))
            theirs.facts.findings = self._expect(Findings, doctor.SECONDS).findings
        return theirs

    def _expect(self, model: type[Message], extra_seconds: float = 0) -> Message:
        """Heartbeats do not put off a message that is due."""
        seconds = self._connection.timeout + extra_seconds
        deadline = time.monotonic() + seconds
        while not self._channel.ready():
            if time.monotonic() > deadline:
                raise self._connection.silence(seconds)
        return self._channel.receive(model)

    def _part(self, spoke_last: bool) -> None:
        if not spoke_last:
            self._channel.send(messages.Goodbye())
            return
        with contextlib.suppress(gpunetio.Error):  # the verdict is whole, whatever becomes of the peer now
            self._expect(messages.Goodbye)

    def _test(self, near: str, arguments: Sequence[str], names: list[str] | None) -> None:
        show(f"\nTesting with the {near} as the near end\n")
        whole = self._verdict
        own = Verdict(family=whole.family, seed=whole.seed, soak=whole.soak)

        def tell(result: Result) -> None:
            self._channel.send(News(news=Tested(result=(result := _shortened(result)))))
            self._results.record(near, result)

        with tempfile.TemporaryDirectory(prefix="gpunetio-hosts-") as folder:
            file, relayed = Path(folder, "turn.json"), Path(folder, "relay")
            claims = self._theirs.facts.capabilities
            turn = Turn(socket=relayed, names=names, far_is_here=near != self._me, capabilities=claims)
            file.write_text(turn.model_dump_json())
            options = ["-p", "gpunetio_conformance.hosts.plugin", f"--gpunetio-turn={file}", *arguments]
            try:
                supervisor = Supervisor(own, tell)
                with Relay(self._channel, relayed, self._connection.timeout, supervisor.cancel):
                    if not supervisor.run(options):
                        raise gpunetio.UsageError("Listing the tests needs no peer. Leave out --connect.")
            finally:
                unfinished = [result for result in own.results.values() if not result.finished]
                for result in unfinished:
                    self._results.record(near, _shortened(result))
        for result in unfinished:
            tell(result)
        problems = [f"On the {self._me}: {problem}"[: ops.MAX_TEXT] for problem in own.problems]
        over = Over(problems=problems, left_out=own.left_out, cut_short=own.cut_short)
        self._channel.send(News(news=over))
        self._results.end_turn(over)

    def _serve(self, near: str) -> None:
        show(f"\nServing the tests of the {self._peer}, at {self._connection.peer}\n")
        while True:
            frame = self._channel.receive_frame()
            if b"\0" in frame:
                self._answer(near, frame)
            elif isinstance(news := self._hear(near, frame), Abandon):
                self._agent.close()
            elif isinstance(news, Over):
                self._results.end_turn(news)
                show("\n")
                return

    def _hear(self, near: str, frame: bytes) -> Abandon | Tested | Over:
        if isinstance(news := self._channel.parse(frame, News).news, Tested):
            if len(frame) > messages.MAX_RESULT or len(self._verdict.results) >= 2 * messages.MAX_TESTS:
                raise self._channel.nonsense("more results than the limit")
            self._results.record(near, news.result)
            show({"passed": ".", "failed": "F", "skipped": "s"}[news.result.outcome])
        return news

    def _answer(self, near: str, packet: bytes) -> None:
        def answered(agent: Pipe) -> bool:
            """The peer's time limit for its test ends the wait. An earlier test's result may come meanwhile."""
            while not agent.poll():
                if self._channel.ready(agent):
                    if isinstance(news := self._hear(near, self._channel.receive_frame()), Abandon):
                        return False
                    if isinstance(news, Over):
                        raise self._channel.nonsense("a message out of turn")
            return True

        text, data = ops.unpack(packet)
        request = self._channel.parse(text, ops.Request)
        # Written afresh, so that an agent sees nothing but what was validated.
        reply = self._agent.ask(ops.pack(request, data), answered)
        self._channel.send_frame(reply or ops.refusal("broken", "It hung."))


def _shortened(result: Result) -> Result:
    texts = {name: getattr(result, name) for name in ("message", "expected", "actual")}
    half = ops.MAX_TEXT // 2
    cut = {name: f"{text[:half]}\n...\n{text[-half:]}" for name, text in texts.items() if len(text) > ops.MAX_TEXT}
    return result.model_copy(update=cut)
