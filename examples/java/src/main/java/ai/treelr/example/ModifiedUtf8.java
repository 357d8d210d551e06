package ai.treelr.example;

import ai.onnxruntime.OnnxTensor;
import ai.onnxruntime.OrtEnvironment;
import ai.onnxruntime.OrtException;
import ai.onnxruntime.OrtSession;
import com.google.gson.stream.JsonReader;
import java.io.ByteArrayOutputStream;
import java.io.IOException;
import java.io.StringReader;
import java.nio.charset.StandardCharsets;
import java.util.HashSet;
import java.util.Map;
import java.util.Set;

/**
 * Makes string tensors that match a model's categories.
 *
 * <p>onnxruntime's Java binding passes every string in JNI's modified UTF-8, which encodes NUL and the characters above
 * U+FFFF, such as emoji, differently from the UTF-8 of an ONNX file. A tensor that holds such a category therefore goes
 * through a small model first: {@code Where(affected, LabelEncoder(text), text)}.
 */
public final class ModifiedUtf8 implements AutoCloseable {
  private static final OrtEnvironment ENV = OrtEnvironment.getEnvironment();
  private static final int STRING = 8; // ONNX element types
  private static final int BOOL = 9;
  private static final int STRINGS = 8; // an ONNX attribute type

  private final Set<String> categories = new HashSet<>(); // those that the two encodings spell differently
  private final OrtSession encoder;

  public ModifiedUtf8(OrtSession model) throws IOException, OrtException {
    String json = model.getMetadata().getCustomMetadata().getOrDefault("treelr.categories", "{}");
    try (JsonReader reader = new JsonReader(new StringReader(json))) {
      for (reader.beginObject(); reader.hasNext(); reader.endArray()) {
        reader.nextName();
        for (reader.beginArray(); reader.hasNext(); ) {
          String category = reader.nextString();
          if (category.chars().anyMatch(unit -> unit == 0 || Character.isSurrogate((char) unit))) {
            categories.add(category);
          }
        }
      }
    }
    try (OrtSession.SessionOptions options = new OrtSession.SessionOptions()) {
      options.setIntraOpNumThreads(1);
      encoder = categories.isEmpty() ? null : ENV.createSession(encoderModel(), options);
    }
  }

  /** As {@code OnnxTensor.createTensor}, for a shape of rows and columns. Close the tensor before this object. */
  public OnnxTensor createTensor(String[] cells, long[] shape) throws OrtException {
    boolean[][] affected = null;
    for (int at = 0, width = (int) shape[1]; encoder != null && at < cells.length; at++) {
      if (categories.contains(cells[at])) {
        affected = affected == null ? new boolean[(int) shape[0]][width] : affected;
        affected[at / width][at % width] = true;
      }
    }
    if (affected == null) {
      return OnnxTensor.createTensor(ENV, cells, shape);
    }
    try (OnnxTensor text = OnnxTensor.createTensor(ENV, cells, shape);
        OnnxTensor mask = OnnxTensor.createTensor(ENV, affected)) {
      return (OnnxTensor) encoder.run(Map.of("text", text, "affected", mask)).get(0); // all that the result owns
    }
  }

  @Override
  public void close() throws OrtException {
    if (encoder != null) {
      encoder.close();
    }
  }

  /** The numbers are those of the fields in onnx.proto. */
  private byte[] encoderModel() {
    Message keys = new Message().add(1, "keys_strings").add(20, STRINGS);
    Message values = new Message().add(1, "values_strings").add(20, STRINGS);
    for (String category : categories) {
      keys.add(9, modified(category));
      values.add(9, category);
    }
    Message lookUp = node("LabelEncoder", "encoded", "text").add(7, "ai.onnx.ml").add(5, keys).add(5, values);
    Message graph = new Message().add(2, "utf8")
        .add(1, lookUp).add(1, node("Where", "result", "affected", "encoded", "text"))
        .add(11, tensor("text", STRING)).add(11, tensor("affected", BOOL)).add(12, tensor("result", STRING));
    Message mlOpset = new Message().add(1, "ai.onnx.ml").add(2, 2);
    return new Message().add(1, 8).add(7, graph).add(8, new Message().add(2, 16)).add(8, mlOpset).toByteArray();
  }

  private static Message node(String operator, String output, String... inputs) {
    Message node = new Message().add(4, operator).add(2, output);
    for (String input : inputs) {
      node.add(1, input);
    }
    return node;
  }

  private static Message tensor(String name, int type) {
    return new Message().add(1, name).add(2, new Message().add(1, new Message().add(1, type)));
  }

  /** Each UTF-16 unit is encoded on its own, and NUL takes two bytes. */
  private static ByteArrayOutputStream modified(String text) {
    ByteArrayOutputStream out = new ByteArrayOutputStream();
    for (char unit : text.toCharArray()) {
      if (unit > 0 && unit < 0x80) {
        out.write(unit);
        continue;
      }
      if (unit < 0x800) {
        out.write(0xC0 | unit >> 6);
      } else {
        out.write(0xE0 | unit >> 12);
        out.write(0x80 | unit >> 6 & 0x3F);
      }
      out.write(0x80 | unit & 0x3F);
    }
    return out;
  }

  /** A protobuf message. */
  private static final class Message extends ByteArrayOutputStream {
    Message add(int field, int number) {
      return varint(field << 3).varint(number);
    }

    Message add(int field, String text) {
      return add(field, text.getBytes(StandardCharsets.UTF_8));
    }

    Message add(int field, ByteArrayOutputStream bytes) {
      return add(field, bytes.toByteArray());
    }

    private Message add(int field, byte[] bytes) {
      varint(field << 3 | 2).varint(bytes.length).writeBytes(bytes);
      return this;
    }

    private Message varint(int value) {
      for (; value > 0x7F; value >>>= 7) {
        write(value & 0x7F | 0x80);
      }
      write(value);
      return this;
    }
  }
}
