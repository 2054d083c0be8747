package peer;

import com.fasterxml.jackson.annotation.JsonInclude;
import io.fabric8.kubernetes.api.model.Namespaced;
import io.fabric8.kubernetes.api.model.Quantity;
import io.fabric8.kubernetes.client.CustomResource;
import io.fabric8.kubernetes.model.annotation.Group;
import io.fabric8.kubernetes.model.annotation.Version;

/** One page of HTML, and how to serve it. */
@Group(Main.GROUP)
@Version("v1")
public class WebPage extends CustomResource<WebPage.Spec, Status> implements Namespaced {
  @JsonInclude(JsonInclude.Include.NON_NULL)
  public record Spec(String html, boolean exposed, int replicas, Quantity cpu, String image) {}
}
