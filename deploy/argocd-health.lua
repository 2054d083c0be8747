-- An Argo CD health check for any primary whose conditions reconcilia keeps. docs/deploying.md says where it goes.
local status = obj.status or {}
local conditions = {}
for _, condition in ipairs(status.conditions or {}) do
  conditions[condition.type] = condition
end
local ready = conditions.Ready

if conditions.Paused then
  return { status = "Suspended", message = conditions.Paused.message }
elseif not ready or status.observedGeneration ~= obj.metadata.generation then
  return { status = "Progressing", message = "the operator has not seen the latest change" }
elseif ready.status == "True" then
  return { status = "Healthy" }
elseif conditions.Stalled then
  return { status = "Degraded", message = ready.message }
end
return { status = "Progressing", message = ready.message }
