"""One router as several processes, which all answer requests on the same two ports.

                 admin calls, scrapes, counts of requests
    primary    ◀──────────────────────────────────────────    each secondary, a fork of the primary
               ──────────────────────────────────────────▶
                 start, stop, questions about its own state

The primary is the process that was started. It alone has the admin service and the metrics, so neither has to agree
with a copy. Requests never wait for it: limits, poison requests and health are in shared memory.
"""
