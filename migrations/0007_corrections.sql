-- The nodes that have reported since the document `nodes` was written. Each replaces its entry there.
CREATE TABLE node_updates (
    name   TEXT PRIMARY KEY,
    record TEXT NOT NULL -- Node
) STRICT;

-- The names of the values' zone, as JSON, and why they are held back if they are.
ALTER TABLE signal_values ADD COLUMN zone TEXT NOT NULL DEFAULT '[]';
ALTER TABLE signal_values ADD COLUMN doubt TEXT;

-- When a row's energy was used, in the signals' own time, which differs in a replay. `cost` and the
-- columns after it count only where these are null. A row now also ends wherever a signal changes.
ALTER TABLE usage ADD COLUMN used_from INTEGER;
ALTER TABLE usage ADD COLUMN used_until INTEGER;

-- The first release's page sent this lasting token to whoever had its port.
DELETE FROM tokens WHERE name = 'dashboard' AND role = '"viewer"';
