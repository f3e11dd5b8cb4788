"""HTTP servers on 127.0.0.1 that implement the wire protocols of the hosted services."""
