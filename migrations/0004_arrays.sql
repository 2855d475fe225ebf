-- Arrays, pipelines and held jobs.

UPDATE jobs SET record = json_set(
    record,
    '$.spec.urgent', json('false'),
    '$.spec.held', json('false'),
    '$.spec.after', json('[]'),
    '$.array', NULL,
    '$.eligible', record -> 'submitted',
    '$.ready_by', NULL)
WHERE json_valid(record);

-- Set for the members of an array, so that it can be summed up without reading their records.
ALTER TABLE jobs ADD COLUMN array_id INTEGER;
ALTER TABLE jobs ADD COLUMN member_state TEXT;
CREATE INDEX jobs_by_array ON jobs (array_id, member_state, ended_at) WHERE array_id IS NOT NULL;
