-- A promised job's part of the plan. The first manager to open this store searches for it.
UPDATE jobs SET record = json_set(record, '$.reserved', json('[]')) WHERE json_valid(record);
