"""Types into a real Jupyter kernel, and reads what its cells show."""

from tests.puppets import TIMEOUT


class Notebook:
    def __init__(self, client):
        self._client = client

    def run(self, source, **options):
        self._cell = self._client.execute(source, **options)

    def show(self, source):
        self.run(source)
        return self.output()

    def prompt(self):
        request = self._client.get_stdin_msg(timeout=TIMEOUT)
        assert request["parent_header"]["msg_id"] == self._cell
        return request["content"]["prompt"]

    def answer(self, line):
        assert self.prompt() == "(Pdb) "
        self._client.input(line)

    def output(self):
        """All that the cell has shown by its end."""
        text = ""
        while True:
            message = self._client.get_iopub_msg(timeout=TIMEOUT)
            content = message["content"]
            if message["parent_header"].get("msg_id") == self._cell:
                if content.get("execution_state") == "idle":
                    return text
                text += content.get("text") or content.get("data", {}).get("text/plain", "")
                text += f"{content['ename']}: {content['evalue']}" if "ename" in content else ""
