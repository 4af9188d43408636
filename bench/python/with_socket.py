"""The same array over a bare socket, with no library, to show what TCP itself takes."""

import socket
import sys

import numpy as np
import work


def serve(listen: str) -> None:
    values = np.ones(work.COUNT)
    with socket.create_server(("127.0.0.1", 0)) as listener:
        listener.settimeout(60)
        print(listener.getsockname()[1], flush=True)
        with listener.accept()[0] as link:
            while link.recv_into(values, 0, socket.MSG_WAITALL):
                link.sendall(values[-1])


def array(port: str) -> None:
    with socket.create_connection(("127.0.0.1", int(port))) as link:
        link.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)

        def store(values: work.Values) -> float:
            link.sendall(values)
            return np.frombuffer(link.recv(8, socket.MSG_WAITALL))[0]

        work.time_arrays(store)


if __name__ == "__main__":
    {"serve": serve, "array": array}[sys.argv[1]](sys.argv[2])
