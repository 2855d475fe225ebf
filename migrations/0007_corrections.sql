-- The nodes that have reported since the document `nodes` was written. Each replaces its entry there.
CREATE TABLE node_updates (
    name   TEXT PRIMARY KEY,
    record TEXT NOT NULL -- Node
) STRICT;
