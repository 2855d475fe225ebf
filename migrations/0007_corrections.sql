-- The nodes that have reported since the document `nodes` was written. Each replaces its entry there.
CREATE TABLE node_updates (
    name   TEXT PRIMARY KEY,
    record TEXT NOT NULL -- Node
) STRICT;

-- The names of the values' zone, as JSON, and why they are held back if they are.
ALTER TABLE signal_values ADD COLUMN zone TEXT NOT NULL DEFAULT '[]';
ALTER TABLE signal_values ADD COLUMN doubt TEXT;
