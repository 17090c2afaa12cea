"""Serve the readers' small Hub on port 8000 of the given address, to those who have its token.

Each file that is sent is printed, with the address of the host that asked.
"""

import sys
from http.server import ThreadingHTTPServer

from data.readers.test_hub import Hub

address, token = sys.argv[1:]


class PrivateHub(Hub):
    def answer(self):
        if self.headers["Authorization"] == f"Bearer {token}":
            super().answer()
        else:
            self.send(b"{}", 401, {"X-Error-Code": "RepoNotFound"})

    def send_file(self, path):
        print(self.client_address[0], path, flush=True)
        super().send_file(path)


Hub.asked, Hub.calls, Hub.limited = [], [], set()
ThreadingHTTPServer((address, 8000), PrivateHub).serve_forever()
