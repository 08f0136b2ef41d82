"""Usage: subscriber.py ENDPOINT

Prints each KV event as a line of JSON. It decodes the frames as a router does, without vLLM.
"""

import json
import sys

import msgspec
import zmq

socket = zmq.Context().socket(zmq.SUB)
socket.subscribe(b"")
socket.connect(sys.argv[1])
while True:
    topic, sequence, batch = socket.recv_multipart()
    for event in msgspec.msgpack.decode(batch)[1]:
        print(json.dumps(event, default=bytes.hex), flush=True)
