"""How our gRPC clients notice that the other side has frozen, or that its node has died without closing anything."""

PING_EVERY_MS = 10_000  # of silence, and only while a call is open
PING_TIMEOUT_MS = 20_000

CLIENT_OPTIONS = (
    ("grpc.keepalive_time_ms", PING_EVERY_MS),
    ("grpc.keepalive_timeout_ms", PING_TIMEOUT_MS),
    ("grpc.http2.ping_timeout_ms", PING_TIMEOUT_MS),
    ("grpc.http2.max_pings_without_data", 0),
)
# By default a server hangs up on a client that pings more than once in five minutes.
SERVER_OPTIONS = (("grpc.http2.min_ping_interval_without_data_ms", PING_EVERY_MS // 2),)
