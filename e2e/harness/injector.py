"""A mutating webhook that adds containers as Istio's does: injector.py STATE_DIR IMAGE.

At /share it adds a share instead, as a policy engine might. At /tracer it mounts a preload file, as
tracing injectors do.
"""

import base64
import json
import ssl
import sys
from http.server import BaseHTTPRequestHandler, HTTPServer

state, image = sys.argv[1:]
PROXY = {"name": "istio-proxy", "image": image, "command": ["sleep", "999"]}
INIT = {**PROXY, "name": "istio-init", "command": ["true"], "securityContext": {"privileged": True}}
PRELOAD = {"name": "tracer", "mountPath": "/etc/ld.so.preload", "subPath": "list"}
PATCHES = {
    "/sidecar": {"/spec/containers/0": PROXY, "/spec/initContainers": [INIT]},
    "/share": {"/metadata/annotations/tranche.dev~1gpu-memory": "1Gi"},
    "/tracer": {"/spec/containers/0/volumeMounts/-": PRELOAD},
}


class Handler(BaseHTTPRequestHandler):
    def do_POST(self):
        review = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        additions = PATCHES[self.path.split("?")[0]].items()
        patch = json.dumps([{"op": "add", "path": at, "value": value} for at, value in additions])
        response = {"uid": review.pop("request")["uid"], "allowed": True, "patchType": "JSONPatch"}
        response["patch"] = base64.b64encode(patch.encode()).decode()
        self.send_response(200)
        self.end_headers()
        self.wfile.write(json.dumps({**review, "response": response}).encode())


tls = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
tls.load_cert_chain(f"{state}/tls.crt", f"{state}/tls.key")
server = HTTPServer(("10.200.0.1", 8443), Handler)
server.socket = tls.wrap_socket(server.socket, server_side=True)
server.serve_forever()
