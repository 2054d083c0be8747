package peer;

import com.fasterxml.jackson.annotation.JsonInclude;
import io.fabric8.kubernetes.api.model.Namespaced;
import io.fabric8.kubernetes.client.CustomResource;
import io.fabric8.kubernetes.model.annotation.Group;
import io.fabric8.kubernetes.model.annotation.Version;
import java.util.List;
import java.util.Map;

/** Data to copy into other namespaces. */
@Group(Main.GROUP)
@Version("v1")
public class Mirror extends CustomResource<Mirror.Spec, Status> implements Namespaced {
  @JsonInclude(JsonInclude.Include.NON_NULL)
  public record Spec(List<String> targets, String configMapName, Map<String, String> data) {}
}
